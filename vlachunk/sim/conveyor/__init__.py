"""An arm sorts cubes off a belt. Its cameras need no OpenGL."""
