// The library for any 64-bit Arm processor. The x86-64 half of a universal binary on macOS gets the portable code.
#define NEON __aarch64__
#include "library.h"
