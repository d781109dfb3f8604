"""A scene in which an arm sorts cubes from a conveyor belt. Its cameras need no OpenGL."""
