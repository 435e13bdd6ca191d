// Calls a library's functions for arm.py, under QEMU. Its arguments are the library, and a file to map at an address.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

int main(int, char** arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW), *address = reinterpret_cast<void*>(atol(arguments[3]));
    if (!library) return fputs(dlerror(), stderr), 1;
    const int file = open(arguments[2], O_RDWR);
    if (mmap(address, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != address) return perror("mmap"), 1;
    char name[64];
    for (long a, b, c; scanf("%63s %ld %ld %ld", name, &a, &b, &c) == 4; fflush(stdout))
        printf("%ld\n", reinterpret_cast<long (*)(long, long, long)>(dlsym(library, name))(a, b, c));
}
