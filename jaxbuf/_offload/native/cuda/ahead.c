// Fetches a drawn batch in the background, so that its read finds it on the card.
//
// Each card has a thread and a stream for this. A draw is only a hint: whatever C cannot gather is
// left to the read, which fetches it again and can ask Python.

#include "card.h"

// Draws that are never read must leave half of the pinned memory to the other calls.
static int64_t most_bytes_ahead(void) { return most_pinned_bytes / 2; }

static int fits_ahead(int64_t bytes) { return bytes <= most_bytes_ahead() / MOST_AHEAD_PER_STORE; }

int may_fetch_ahead(const Layout *layout) { return fits_ahead(staged_bytes(layout)); }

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

// Starts the card's stream and thread for draws, unless it has them. Returns whether it now has.
static int prepare(Card *card, Failure *failure) {
  pthread_mutex_lock(&card->lock);
  if (!card->side_stream) DRIVE(failure, cuStreamCreate, &card->side_stream, NON_BLOCKING_STREAM);
  if (card->side_stream && !card->has_thread) card->has_thread = start_thread(fetch_for_ever, card);
  const int has_thread = card->has_thread;
  pthread_mutex_unlock(&card->lock);
  return has_thread;
}

// Points the crossing's results at memory of its own on the card. Returns 0 if it can get none.
static int redirect_results(Crossing *crossing) {
  Staging *staging = crossing->staging;
  if (!staging->last_use || !fits_ahead(staging->bytes)) return 0;
  if (!staging->twin) {
    CUdeviceptr address;
    const CUresult result = driver.cuMemAlloc(&address, staging->bytes);
    if (result == OUT_OF_MEMORY || !succeeded(&crossing->failure, "cuMemAlloc", result)) return 0;
    staging->twin = address;
  }
  for (int64_t i = COLUMNS; i < crossing->layout->buffers; i++)
    crossing->on_card[i] = staging->twin + ((char *)crossing->host[i] - staging->host);
  return 1;
}

// Returns the position of a draw that the card should no longer keep, or -1. It needs the lock.
static int surplus_draw(const Card *card, uint64_t newest_store) {
  int64_t bytes = 0;
  int of_that_store = 0;
  for (int i = card->ahead_count - 1; i >= 0; i--) {
    const uint64_t store = store_name(card->ahead[i], 0);
    bytes += card->ahead[i]->staging->bytes;
    of_that_store += store == newest_store;
    if (!is_open(store) || of_that_store > MOST_AHEAD_PER_STORE) return i;
  }
  return bytes > most_bytes_ahead() ? 0 : -1;
}

// Ends the oldest draws that are too many, and those of closed stores. It needs the lock, and lets
// go of it meanwhile. Whenever it does, the list has room for one more.
static void drop_surplus(Card *card, uint64_t newest_store, Failure *failure) {
  for (;;) {
    const int position = card->ahead_count == MOST_AHEAD ? 0 : surplus_draw(card, newest_store);
    if (position < 0) return;
    Crossing *dropped = unlist(card, position);
    wait_for_thread(card, dropped);
    pthread_mutex_unlock(&card->lock);
    end_crossing(dropped, failure);
    pthread_mutex_lock(&card->lock);
  }
}

// Gives a draw's crossing to the card's thread, or ends it.
void fetch_ahead(Crossing *crossing, Failure *failure) {
  Card *card = crossing->card;
  const int has_work = download_wanted_rows(crossing) && far_rows(crossing);
  if (!has_work || !redirect_results(crossing) || !prepare(card, &crossing->failure)) {
    end_crossing(crossing, failure);
    return;
  }
  pthread_mutex_lock(&card->lock);
  crossing->stream = card->side_stream;
  card->ahead[card->ahead_count++] = crossing;
  pthread_cond_broadcast(&card->progress);
  drop_surplus(card, store_name(crossing, 0), failure);
  pthread_mutex_unlock(&card->lock);
}

// Returns the position of the draw with the most of a read's rows, or -1. It needs the lock.
static int best_draw(const Crossing *read) {
  int best = -1;
  int64_t most = 0;
  for (int i = 0; i < read->card->ahead_count; i++) {
    const Crossing *drawn = read->card->ahead[i];
    const int64_t shared = is_open(store_name(drawn, 0)) ? shared_rows(read, drawn) : 0;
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
