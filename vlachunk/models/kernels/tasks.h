// How a matrix multiplication is shared among threads.
#pragma once

#include "integers.h"

#define TASK_ROWS 96  // with a strip's sums, they stay in the second-level cache
#define STRIP_STRIDE (2 * BLOCK + LANES)  // not a power of two, or the rows would share the cache's sets

// A product is cut into bands of rows and strips of panels, and each thread takes one task after another.
typedef struct {
    size rows, panels, bands, strip_panels;
    size whole;   // so many tasks are a whole band of a strip
    size pieces;  // each one after those is cut into so many, so that the threads finish together
    size count;
} Tasks;

typedef struct {
    size top, rows, strip, first_panel, end_panel;
} Task;

// Unless its width `is_fixed`, a strip is made narrower where that gives each thread the same work.
INLINE Tasks plan(size rows, size panels, size strip_panels, int is_fixed, size threads) {
    Tasks tasks = {rows, panels, parts(rows, TASK_ROWS), strip_panels};
    if (!is_fixed && tasks.bands < 2 * threads)
        tasks.strip_panels = parts(panels, threads * parts(panels, threads * tasks.strip_panels));
    size all = tasks.bands * parts(panels, tasks.strip_panels);
    tasks.whole = all - least(all, threads);
    tasks.pieces = least(4, parts(rows / tasks.bands, 24));
    tasks.count = tasks.whole + (all - tasks.whole) * tasks.pieces;
    return tasks;
}

INLINE Task task_at(const Tasks *tasks, size index) {
    size pieces = index < tasks->whole ? 1 : tasks->pieces;
    size whole = index < tasks->whole ? index : tasks->whole + (index - tasks->whole) / pieces;
    size piece = whole % tasks->bands * pieces + (index - tasks->whole) % pieces;
    size top = piece * tasks->rows / (tasks->bands * pieces);
    size bottom = (piece + 1) * tasks->rows / (tasks->bands * pieces);
    size strip = whole / tasks->bands;
    size first = strip * tasks->strip_panels;
    return (Task){top, bottom - top, strip, first, least(first + tasks->strip_panels, tasks->panels)};
}
