// The library for Arm processors with dot products of bytes. setup.py gives the flags.
#define DOTPROD __aarch64__
#define NEON __aarch64__
#include "library.h"
