"""The optional C library, and the Python that builds, loads and calls it.

`jaxbuf.h` says what each C file does.
"""
