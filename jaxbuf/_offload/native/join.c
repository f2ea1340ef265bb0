// Copies blocks from the columns of the device's ring into a chunk.

#include "jaxbuf.h"

#include <string.h>

typedef struct {
  int64_t address, width;
} Column;

// Writes the blocks at the positions `source` of the columns to `out`, one after the other. In each
// row of `out`, the columns' rows lie side by side.
EXPORT void jaxbuf_join(char *out, const int64_t *source, int64_t blocks, int64_t block_rows,
                        const Column *columns, int64_t column_count) {
  for (int64_t block = 0; block < blocks; block++) {
    const int64_t first = source[block] * block_rows;
    for (int64_t row = first; row < first + block_rows; row++) {
      for (int64_t i = 0; i < column_count; i++) {
        const int64_t width = columns[i].width;
        const char *from = (const char *)columns[i].address + row * width;
        if (width == 1)
          *out = *from;
        else
          memcpy(out, from, width);
        out += width;
      }
    }
  }
}
