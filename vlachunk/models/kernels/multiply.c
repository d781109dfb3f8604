// The inner loop: a tile of rows times one block of a panel.
#include "integers.h"

#if LANES == 16 && !defined(__AVX512VNNI__) && !defined(INT8)

// Each load goes a row ahead and each addition a row behind, so that fewer instructions wait in the CPU.
INLINE void add_products(bits tile[][2], const RowBlock *rows, int count, size word, bits left, bits right) {
    bits both = broadcast_word(rows[0].values + WORD * word);
    bits late[2] = {0};
#pragma GCC unroll 12
    for (int row = 0; row < count; row++) {
        bits following = row + 1 < count ? broadcast_word(rows[row + 1].values + WORD * word) : both;
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            bits products = pair_products(both, half ? right : left);
            if (row) tile[row - 1][half] = added(tile[row - 1][half], late[half]);
            late[half] = products;
        }
        both = following;
    }
    tile[count - 1][0] = added(tile[count - 1][0], late[0]);
    tile[count - 1][1] = added(tile[count - 1][1], late[1]);
}

#else

INLINE void add_products(bits tile[][2], const RowBlock *rows, int count, size word, bits left, bits right) {
#pragma GCC unroll 12
    for (int row = 0; row < count; row++) {
        bits both = broadcast_word(rows[row].values + WORD * word);
        tile[row][0] = add_word_products(tile[row][0], both, left);
        tile[row][1] = add_word_products(tile[row][1], both, right);
    }
}

#endif

// `count` must be a constant, so that the sums stay in registers. Each word fetches `next_step` bytes ahead.
INLINE void sum_tile(bits tile[][2], const RowBlock *rows, int count, const PanelBlock *panel, size words,
                     const char *next, size next_step) {
#pragma GCC unroll 12
    for (int row = 0; row < count; row++) tile[row][0] = tile[row][1] = (bits){0};
    for (size first = 0; first < words; first += 2)
#pragma GCC unroll 2
        for (int second = 0; second < 2; second++) {
            size word = first + second;
            __builtin_prefetch(next, 0, 2);
            if (LANES == 16 && count <= 9) __builtin_prefetch(next + 64, 0, 2);  // it may be the only tile
            next += next_step;
            add_products(tile, rows, count, word, (bits)panel->words[word][0], (bits)panel->words[word][1]);
        }
}

#if LANES == 8 && (defined(__AVXVNNI__) || !defined(INT8))

#ifdef __AVXVNNI__
#define ADD(WEIGHTS, SUM) "%{vex%} " VNNI_INSTRUCTION " %%ymm" #WEIGHTS ", %%ymm14, %" #SUM "\n"
#else
#define ADD(WEIGHTS, SUM) \
    "vpmaddwd %%ymm" #WEIGHTS ", %%ymm14, %%ymm15\n vpaddd %%ymm15, %" #SUM ", %" #SUM "\n"
#endif
#define QUOTED(VALUE) #VALUE
#define TEXT(MACRO) QUOTED(MACRO)
#define ROW(AT, INDEX, LEFT, RIGHT)                                                                  \
    "vbroadcastss 4 * " #AT " + " TEXT(ROW_BLOCK_BYTES) " * " #INDEX "(%[values]), %%ymm14\n"        \
    ADD(12, LEFT) ADD(13, RIGHT)
#define EACH_ROW(AT)                                                                                 \
    "vmovdqu 64 * " #AT "(%[weights]), %%ymm12\n vmovdqu 64 * " #AT " + 32(%[weights]), %%ymm13\n"   \
    ROW(AT, 0, 0, 1) ROW(AT, 1, 2, 3) ROW(AT, 2, 4, 5) ROW(AT, 3, 6, 7) ROW(AT, 4, 8, 9) ROW(AT, 5, 10, 11)
#define SUMS(INDEX) "=&x"(tile[INDEX][0]), "=&x"(tile[INDEX][1])

// As `sum_tile`. Six rows take all 16 registers, where a compiler would spill some of the sums.
INLINE void sum_whole_tile(bits tile[][2], const RowBlock *rows, const PanelBlock *panel, size words,
                           const char *next, size next_step) {
    const void *weights = panel->words;
    __asm__(".irp sum, %0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11\n"
            "vpxor \\sum, \\sum, \\sum\n"
            ".endr\n"
            ".p2align 5\n"
            "1: prefetcht1 (%[next])\n"
            "prefetcht1 (%[next], %[step])\n"
            EACH_ROW(0) EACH_ROW(1)
            "lea (%[next], %[step], 2), %[next]\n"
            "add $8, %[values]\n"
            "add $128, %[weights]\n"
            "cmp %[end], %[weights]\n"
            "jb 1b"
            : SUMS(0), SUMS(1), SUMS(2), SUMS(3), SUMS(4), SUMS(5),
              [values] "+&r"(rows), [weights] "+&r"(weights), [next] "+&r"(next)
            : [step] "r"(next_step), [end] "r"(panel->words + words)
            : "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
}

#else

INLINE void sum_whole_tile(bits tile[][2], const RowBlock *rows, const PanelBlock *panel, size words,
                           const char *next, size next_step) {
    sum_tile(tile, rows, TILE_ROWS, panel, words, next, next_step);
}

#endif

INLINE void multiply_tile(const RowBlock *rows, int count, const PanelBlock *panel, size words, Sums start,
                          Sums out, const char *next, size next_step) {
    bits tile[TILE_ROWS][2];
    if (count == TILE_ROWS)
        sum_whole_tile(tile, rows, panel, words, next, next_step);
    else
        sum_tile(tile, rows, count, panel, words, next, next_step);
    floats left_scales = panel->scales[0];
    floats right_scales = panel->scales[1];
#ifdef INT8
    ints corrections[2] = {panel->corrections[0], panel->corrections[1]};
#endif
#pragma GCC unroll 12
    for (int row = 0; row < count; row++) {
#ifdef INT8
        for (int half = 0; half < 2; half++)
            tile[row][half] = (bits)((ints)tile[row][half] + corrections[half]);
#endif
        float scale = rows[row].scale;
        floats left = widened((ints)tile[row][0]) * left_scales;
        floats right = widened((ints)tile[row][1]) * right_scales;
        AT(out.first_row) = AT(start.first_row) + left * scale;
        AT(out.first_row + LANES) = AT(start.first_row + LANES) + right * scale;
        start.first_row += start.stride;
        out.first_row += out.stride;
    }
}

#define TILE(COUNT) \
    case COUNT: multiply_tile(rows, COUNT, panel, words, start, out, ahead, step); break;

void multiply_panel(const RowBlock *rows, size count, const PanelBlock *panel, size depth, Sums start,
                    Sums out, const void *next) {
    size words = words_in(depth);
    int tiles = parts(count, TILE_ROWS);
    // The next block is fetched evenly over all tiles, so that memory and arithmetic overlap.
    size step = next ? ((int)sizeof(floats[2]) + tiles - 1) / tiles : 0;
    const char *ahead = next ? next : panel;
    for (; tiles; tiles--) {
        int taken = ((int)count + tiles - 1) / tiles;
        switch (taken) {
            TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6)
#if TILE_ROWS == 12
            TILE(7) TILE(8) TILE(9) TILE(10) TILE(11) TILE(12)
#endif
        }
        count -= taken;
        rows += taken;
        start.first_row += taken * start.stride;
        out.first_row += taken * out.stride;
        ahead += step * words;
    }
}
