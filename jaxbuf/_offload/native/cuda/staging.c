// Keeps each card's pinned memory, in pieces whose sizes are powers of two.
//
// Pinning takes milliseconds, and freeing makes the whole card wait. So a piece is kept for as long
// as the process lives, and reused. Once a card has reached its limit, or the system allows no
// more, a crossing that finds no piece gets ordinary memory. The driver copies that more slowly.

#include "card.h"

#include <stdlib.h>

enum { SMALLEST_PIECE = 1 << 16 };

_Atomic int64_t most_pinned_bytes;

static Card *cards;
static pthread_mutex_t cards_lock = PTHREAD_MUTEX_INITIALIZER;

// Returns the card that a context belongs to, or NULL if there is no memory.
Card *card_of(CUcontext context) {
  pthread_mutex_lock(&cards_lock);
  Card *card = cards;
  while (card && card->context != context) card = card->next;
  if (!card && (card = malloc(sizeof *card))) {
    *card = (Card){cards, context, PTHREAD_MUTEX_INITIALIZER, .may_pin_more = 1,
                   .progress = PTHREAD_COND_INITIALIZER};
    cards = card;
  }
  pthread_mutex_unlock(&cards_lock);
  return card;
}

int has_several_cards(void) {
  pthread_mutex_lock(&cards_lock);
  const int several = cards && cards->next;
  pthread_mutex_unlock(&cards_lock);
  return several;
}

// Returns the smallest free piece with a size between two bounds, or NULL. It needs the lock.
static Staging *free_piece(const Card *card, int64_t fewest_bytes, int64_t most_bytes) {
  Staging *best = NULL;
  for (Staging *piece = card->stagings; piece; piece = piece->next) {
    if (piece->is_taken || piece->bytes < fewest_bytes || piece->bytes > most_bytes) continue;
    if (!best || piece->bytes < best->bytes) best = piece;
  }
  return best;
}

// Pins memory for a piece. Returns 0 after a failure, or if the system allows no more.
static int pin(Staging *piece, CUstream stream, Failure *failure) {
  // Pinning may wait for the card while it holds up others. So no collective may be running.
  if (!DRIVE(failure, cuStreamSynchronize, stream)) return 0;
  const CUresult result = driver.cuMemHostAlloc((void **)&piece->host, piece->bytes, 0);
  if (result == OUT_OF_MEMORY || !succeeded(failure, "cuMemHostAlloc", result)) return 0;
  return DRIVE(failure, cuEventCreate, &piece->last_use, EVENT_WITHOUT_TIMING);
}

// Returns a new piece that is taken, or NULL. Its bytes have been counted already.
static Staging *new_piece(Card *card, int64_t bytes, CUstream stream, Failure *failure) {
  Staging made = {.bytes = bytes, .is_taken = 1};
  Staging *piece = malloc(sizeof *piece);
  const int is_made = piece && pin(&made, stream, failure);
  pthread_mutex_lock(&card->lock);
  if (is_made) {
    made.next = card->stagings;
    *piece = made;
    card->stagings = piece;
  } else {
    card->pinned_bytes -= bytes;
    card->may_pin_more = has_failed(failure);  // The system is asked only until it has refused.
  }
  pthread_mutex_unlock(&card->lock);
  if (!is_made) free(piece);
  return is_made ? piece : NULL;
}

static Staging *unpinned(int64_t bytes) {
  Staging *staging = malloc(sizeof *staging + bytes);
  if (staging) *staging = (Staging){.bytes = bytes, .host = (char *)(staging + 1)};
  return staging;
}

// Returns host memory that no copy is still using, or NULL.
Staging *take_staging(Card *card, int64_t bytes, CUstream stream, Failure *failure) {
  int64_t size = SMALLEST_PIECE;
  while (size < bytes) size *= 2;
  pthread_mutex_lock(&card->lock);
  const int may_pin = card->may_pin_more && card->pinned_bytes + size <= most_pinned_bytes;
  Staging *piece = free_piece(card, size, may_pin ? size : INT64_MAX);
  if (piece) piece->is_taken = 1;
  if (!piece && may_pin) card->pinned_bytes += size;
  pthread_mutex_unlock(&card->lock);
  if (piece) return DRIVE(failure, cuEventSynchronize, piece->last_use) ? piece : NULL;
  if (may_pin) piece = new_piece(card, size, stream, failure);
  return piece || has_failed(failure) ? piece : unpinned(bytes);
}

// Lets other crossings have the memory, once `stream` has done all that is queued on it now. If the
// driver cannot say when that is, the memory is never used again.
void give_back(Card *card, Staging *staging, CUstream stream, Failure *failure) {
  if (!staging->last_use) {
    const CUresult result = driver.cuStreamSynchronize(stream);
    if (succeeded(failure, "cuStreamSynchronize", result)) free(staging);
    return;
  }
  if (!succeeded(failure, "cuEventRecord", driver.cuEventRecord(staging->last_use, stream))) return;
  pthread_mutex_lock(&card->lock);
  staging->is_taken = 0;
  pthread_mutex_unlock(&card->lock);
}
