// Shares large jobs among threads, since one core cannot use all of the memory's bandwidth.
//
// The process has one pool. Its threads start when they are first needed, and then stay. While XLA
// runs a program on the CPU, its own threads are awake and would compete with them for the cores.
// So a call from such a program borrows XLA's threads as its helpers instead.
//
// The caller works on its own job too. So a job never waits for a helper to wake, and if the pool
// is busy with another job or cannot start a thread, the caller does all the work.

#include "jaxbuf.h"

#include <sched.h>
#include <signal.h>

enum { MOST_THREADS = 16, TASKS_PER_THREAD = 8, TASK_BYTES = 1 << 17, THREAD_BYTES = 1 << 18 };

static int most_threads = 1;  // The caller is one of them.

static struct Pool {
  pthread_mutex_t lock;
  pthread_cond_t invitation, departure;
  Job *job;
  int helpers, invited;
  atomic_int working;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER};

void size_pool(int cpus) { most_threads = smaller(cpus, MOST_THREADS); }

// A forked child has none of the threads.
void forget_pool(void) {
  pool =
      (struct Pool){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER};
}

static _Thread_local Lender *lender;

// Has this thread's jobs borrow their helpers from `threads`, or with NULL use the pool's own.
void borrow_from(Lender *threads) { lender = threads; }

// Takes an invitation, and works on the job. It needs the lock, and lets go of it meanwhile.
static void help(void) {
  Job *job = pool.job;
  pool.invited--;
  pool.working++;
  pthread_mutex_unlock(&pool.lock);
  job->work(job);
  pthread_mutex_lock(&pool.lock);
  if (!--pool.working) pthread_cond_signal(&pool.departure);
}

static void *help_for_ever(void *unused) {
  pthread_mutex_lock(&pool.lock);
  for (;;) {
    while (!pool.invited) pthread_cond_wait(&pool.invitation, &pool.lock);
    help();
  }
  return unused;
}

// A borrowed thread may come after the job has ended.
static void help_if_invited(void *unused) {
  (void)unused;
  pthread_mutex_lock(&pool.lock);
  if (pool.invited) help();
  pthread_mutex_unlock(&pool.lock);
}

// Returns whether it has started a thread. Signals such as Ctrl-C are left to Python's threads.
int start_thread(void *(*function)(void *), void *argument) {
  sigset_t blocked, before;
  sigfillset(&blocked);
  sigdelset(&blocked, SIGSEGV);  // A fault of the thread's own must still reach its handler.
  sigdelset(&blocked, SIGBUS);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  pthread_t thread;
  const int started = !pthread_create(&thread, NULL, function, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (started) pthread_detach(thread);
  return started;
}

// Offers a job to some helpers. Returns 0 if they have another.
static int invite(Job *job, int helpers) {
  pthread_mutex_lock(&pool.lock);
  const int is_free = !pool.job;
  if (is_free) {
    while (!lender && pool.helpers < helpers && start_thread(help_for_ever, NULL)) pool.helpers++;
    pool.job = job;
    pool.invited = helpers;
  }
  pthread_mutex_unlock(&pool.lock);
  for (int i = 0; is_free && i < helpers; i++) {
    if (lender)
      lender->run(lender, help_if_invited);
    else
      pthread_cond_signal(&pool.invitation);
  }
  return is_free;
}

// Withdraws the invitations, and waits for the helpers that have taken one.
static void end_job(void) {
  enum { YIELDS = 256 };
  pthread_mutex_lock(&pool.lock);
  pool.invited = 0;
  pthread_mutex_unlock(&pool.lock);
  // Their last tasks mostly end sooner than this thread could fall asleep and wake again.
  for (int i = 0; i < YIELDS && pool.working; i++) sched_yield();
  pthread_mutex_lock(&pool.lock);
  while (pool.working) pthread_cond_wait(&pool.departure, &pool.lock);
  pool.job = NULL;
  pthread_mutex_unlock(&pool.lock);
}

// Cuts a job that is about as much work as copying `bytes` into tasks, and runs them all. Returns 0
// if one of them has failed.
int run_job(Job *job, int64_t bytes, int64_t most_tasks) {
  const int threads = smaller(smaller(bytes / THREAD_BYTES, most_tasks), most_threads);
  job->tasks = 1;
  if (threads > 1)
    job->tasks = smaller(smaller(bytes / TASK_BYTES, most_tasks), threads * TASKS_PER_THREAD);
  const int has_help = threads > 1 && invite(job, threads - 1);
  job->work(job);
  if (has_help) end_job();
  return !job->failed;
}
