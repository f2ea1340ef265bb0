// Interleaves the frames of a stack whose axis of frames is not the first.

#include "jaxbuf.h"

// With a constant `count` and `piece`, the compiler turns these loops into vector shuffles.
static inline __attribute__((always_inline)) void in_pieces(char *restrict out,
                                                            const char *restrict frames,
                                                            int64_t count, int64_t width,
                                                            int64_t piece) {
  for (int64_t i = 0; i < width / piece; i++)
    for (int64_t frame = 0; frame < count; frame++)
      memcpy(out + (i * count + frame) * piece, frames + frame * width + i * piece, piece);
}

// Takes a `piece` of each of `count` frames in turn. The frames have `width` bytes each.
void interleave(char *out, const char *frames, int64_t count, int64_t width, int64_t piece) {
  if (piece == 1 && count == 4)
    in_pieces(out, frames, 4, width, 1);
  else if (piece == 1 && count == 2)
    in_pieces(out, frames, 2, width, 1);
  else if (piece == 1 && count == 3)
    in_pieces(out, frames, 3, width, 1);
  else if (piece == 1)
    in_pieces(out, frames, count, width, 1);
  else if (piece == 2)
    in_pieces(out, frames, count, width, 2);
  else if (piece == 3)
    in_pieces(out, frames, count, width, 3);
  else if (piece == 4)
    in_pieces(out, frames, count, width, 4);
  else
    in_pieces(out, frames, count, width, piece);
}
