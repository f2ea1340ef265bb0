// Loads NVIDIA's driver, and puts its errors into words.

#include "card.h"

#include <dlfcn.h>
#include <stdio.h>

Driver driver;
atomic_int has_driver;

// Loads the library with this name. Returns NULL, or why it cannot be used.
EXPORT const char *jaxbuf_load_driver(const char *library_name, int64_t pinned_bytes_per_card) {
  most_pinned_bytes = pinned_bytes_per_card;
  void *library = dlopen(library_name, RTLD_NOW | RTLD_LOCAL);
  if (!library) return dlerror();
  Driver found;
#define FIND(name, suffix, parameters) \
  if (!(*(void **)&found.name = dlsym(library, #name suffix))) return dlerror();
  DRIVER_FUNCTIONS(FIND)
  if (!has_driver) driver = found;
  has_driver = 1;
  return NULL;
}

// Notes a failure, unless there is an earlier one or the text is empty. Returns 0.
int fail(Failure *failure, const char *text) {
  if (!has_failed(failure)) snprintf(failure->text, sizeof failure->text, "%s", text);
  return 0;
}

int succeeded(Failure *failure, const char *function, CUresult result) {
  if (!result) return 1;
  const char *name = NULL;
  driver.cuGetErrorName(result, &name);
  char text[320];
  snprintf(text, sizeof text,
           "The CUDA driver's %s failed with %s (%u), in jaxbuf's handler for Host and Disk. The "
           "cause may be an earlier operation on the card. To run without that handler, set "
           "JAXBUF_CUDA=0.",
           function, name ? name : "an unknown error", result);
  // The other cards may be waiting for this one in a collective, and then no error reaches Python.
  if (has_several_cards()) fprintf(stderr, "%s\n", text);
  return fail(failure, text);
}
