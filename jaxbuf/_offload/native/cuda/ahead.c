// Fetches a drawn batch in the background, so that its read finds it on the card.
//
// Each card has a thread and a stream for this. A draw is only a hint: whatever C cannot gather is
// left to the read, which fetches it again and can ask Python.

#include "card.h"

// Draws that are never read must leave half of the pinned memory to the other calls.
int may_fetch_ahead(const Layout *layout) {
  return staged_bytes(layout) <= most_pinned_bytes / (2 * MOST_AHEAD);
}

// Brings the rows from the disk first, since a gather holds the store's lock while it waits.
static void wait_for_disk(const Crossing *crossing, const Call *trimmed) {
  void *buffers[COLUMNS];
  for (int64_t lane = 0; lane < crossing->layout->lanes; lane++) {
    for (int64_t i = 0; i < COLUMNS; i++) buffers[i] = lane_on_host(crossing, lane, i);
    Entry *entry;
    Store *store = lock_store(name_in(buffers[HANDLE]), &entry);
    if (!store) continue;
    const int is_cached = seems_cached(store, trimmed, buffers);
    jaxbuf_unlock(entry);
    if (!is_cached) jaxbuf_fetch(trimmed, buffers);
  }
}

// Gathers a draw's rows and queues their upload. Returns whether they are on their way.
static int fetch(Crossing *crossing) {
  int64_t room[size_of_call(crossing->call) / sizeof(int64_t)];
  Call *trimmed = (Call *)room;
  if (!pack_rows(crossing, NULL, trimmed)) return 0;
  wait_for_disk(crossing, trimmed);
  Request request = request_for(crossing, trimmed);
  if (!serve_without_python(&request)) return 0;
  Failure *failure = &crossing->failure;
  if (!DRIVE(failure, cuCtxPushCurrent, crossing->card->context)) return 0;
  upload_rows(crossing, NULL);
  DRIVE(failure, cuEventRecord, crossing->staging->last_use, crossing->stream);
  CUcontext popped;
  succeeded(failure, "cuCtxPopCurrent", driver.cuCtxPopCurrent(&popped));
  return !has_failed(failure);
}

// Returns the oldest draw that no thread has begun, or NULL. It needs the lock.
static Crossing *next_waiting(const Card *card) {
  for (int i = 0; i < card->ahead_count; i++)
    if (card->ahead[i]->stage == WAITING) return card->ahead[i];
  return NULL;
}

// Fetches a waiting draw on this thread. It needs the lock, and lets go of it meanwhile.
static void advance_draw(Card *card, Crossing *crossing) {
  crossing->stage = FETCHING;
  pthread_mutex_unlock(&card->lock);
  const int is_fetched = fetch(crossing);
  pthread_mutex_lock(&card->lock);
  crossing->stage = is_fetched ? FETCHED : DECLINED;
  pthread_cond_broadcast(&card->progress);
}

static void *fetch_for_ever(void *argument) {
  Card *card = argument;
  pthread_mutex_lock(&card->lock);
  for (;;) {
    Crossing *crossing = next_waiting(card);
    if (crossing)
      advance_draw(card, crossing);
    else
      pthread_cond_wait(&card->progress, &card->lock);
  }
  return NULL;
}

// Takes a draw off the card's list. It needs the lock.
static Crossing *unlist(Card *card, int position) {
  Crossing *crossing = card->ahead[position];
  card->ahead_count--;
  for (int i = position; i < card->ahead_count; i++) card->ahead[i] = card->ahead[i + 1];
  return crossing;
}

// Waits until the card's thread is not working on a draw. It needs the lock.
static void wait_for_thread(Card *card, const Crossing *crossing) {
  while (crossing->stage == FETCHING) pthread_cond_wait(&card->progress, &card->lock);
}

// Returns whether the card has a stream and a thread for draws, after starting what is missing.
static int is_prepared(Card *card, Failure *failure) {
  pthread_mutex_lock(&card->lock);
  if (!card->side_stream) DRIVE(failure, cuStreamCreate, &card->side_stream, NON_BLOCKING_STREAM);
  if (card->side_stream && !card->has_thread) card->has_thread = start_thread(fetch_for_ever, card);
  const int has_thread = card->has_thread;
  pthread_mutex_unlock(&card->lock);
  return has_thread;
}

// Points the crossing's results at memory of its own on the card. Returns 0 if there is none.
static int has_room_on_card(Crossing *crossing) {
  Staging *staging = crossing->staging;
  if (!staging->last_use) return 0;
  if (!staging->on_card) {
    CUdeviceptr address;
    const CUresult result = driver.cuMemAlloc(&address, staging->bytes);
    if (result == OUT_OF_MEMORY || !succeeded(&crossing->failure, "cuMemAlloc", result)) return 0;
    staging->on_card = address;
  }
  for (int64_t i = COLUMNS; i < crossing->layout->buffers; i++)
    crossing->on_card[i] = staging->on_card + ((char *)crossing->host[i] - staging->host);
  return 1;
}

// Gives a draw's crossing to the card's thread, or ends it. Too many draws push out the oldest.
void fetch_ahead(Crossing *crossing, Failure *failure) {
  Card *card = crossing->card;
  if (!download_wanted_rows(crossing) || !has_room_on_card(crossing) ||
      !is_prepared(card, &crossing->failure)) {
    end_crossing(crossing, failure);
    return;
  }
  pthread_mutex_lock(&card->lock);
  Crossing *oldest = card->ahead_count == MOST_AHEAD ? unlist(card, 0) : NULL;
  crossing->stream = card->side_stream;
  card->ahead[card->ahead_count++] = crossing;
  pthread_cond_broadcast(&card->progress);
  if (oldest) wait_for_thread(card, oldest);
  pthread_mutex_unlock(&card->lock);
  if (oldest) end_crossing(oldest, failure);
}

// Returns the position of the draw with the most of a read's rows, or -1. It needs the lock.
static int best_draw(const Crossing *read) {
  int best = -1;
  int64_t most = 0;
  for (int i = 0; i < read->card->ahead_count; i++) {
    const int64_t shared = shared_rows(read, read->card->ahead[i]);
    if (shared > most) best = i;
    most = larger(most, shared);
  }
  return best;
}

// Returns the draw that has fetched a read's batch, or NULL. The read's stream then waits for the
// draw's upload, and the caller ends the draw's crossing.
Crossing *take_drawn(Crossing *read) {
  Card *card = read->card;
  pthread_mutex_lock(&card->lock);
  const int position = best_draw(read);
  Crossing *drawn = position < 0 ? NULL : unlist(card, position);
  if (drawn && drawn->stage == WAITING) advance_draw(card, drawn);
  if (drawn) wait_for_thread(card, drawn);
  pthread_mutex_unlock(&card->lock);
  if (!drawn) return NULL;
  if (drawn->stage == FETCHED &&
      DRIVE(&read->failure, cuStreamWaitEvent, read->stream, drawn->staging->last_use, 0)) {
    drawn->stream = read->stream;
    return drawn;
  }
  end_crossing(drawn, &read->failure);
  return NULL;
}
