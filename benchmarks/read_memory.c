#include <stddef.h>
#include <stdint.h>

enum { LINE = 64, SKEW = 9 * LINE }; /* runs that lie a power of two apart would share cache sets */

/* Touches every cache line of `data`, as `streams` runs side by side. One byte brings in its whole line. */
uint64_t read_memory(const char *data, size_t size, size_t streams, size_t ahead) {
    size_t length = size / streams / LINE * LINE - SKEW;
    uint64_t sum = 0;
    for (size_t offset = 0; offset < length; offset += LINE)
        for (size_t stream = 0; stream < streams; stream++) {
            const char *line = data + stream * length + offset;
            __builtin_prefetch(line + ahead);
            sum += *(const volatile char *)line;
        }
    return sum;
}
