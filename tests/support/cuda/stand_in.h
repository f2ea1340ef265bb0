// What the stand-in's two halves share. driver.c plays NVIDIA's driver, and runtime.c plays XLA.

#include <stdint.h>

#include "driver.h"

// The tests read and write it. __init__.py declares the same struct.
typedef struct {
  int64_t generation;    // Each new value gives every device a new card.
  int64_t has_rival;     // Whether another stream uses the handler right after each read.
  int64_t failing_call;  // The call with this number fails.
  int64_t error;         // With this code, if it is not 0.
  int64_t calls, waits, copies, unpinned_copies, pinned_bytes, cards;
  int64_t downloaded, uploaded, uploaded_ahead, copied_on_card;
  char failing[32];  // Every call of this function fails.
  char skipped[32];  // Every call of this function does nothing, as if the handler had none.
  char failed[32];   // The function that has last been failed.
  char misuse[96];   // The last rule that the handler has broken.
} Controls;

extern Controls controls;

// Returns a stream on the card of another, or with NULL on a new card.
CUstream new_xla_stream(CUstream beside);
// Waits up to a second until a draw has queued an upload, and has that done at once.
void finish_draws_upload(int64_t uploaded_before);
// Allocates memory on a card, and queues the copy of any contents into it.
CUdeviceptr put_on_card(CUstream stream, const void *contents, size_t bytes);
// Waits for the stream, copies the memory to `contents` if that is given, and frees it.
void take_from_card(CUstream stream, CUdeviceptr address, void *contents);
