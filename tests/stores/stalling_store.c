// The example back end, whose calls stall for as long as its folder has a file named after them.
#define sapwood_store folder_store_functions
#include "../../examples/folder_store.c"
#undef sapwood_store

static void stall(const folder_store* store, const char* call) {
  char path[PATH_MAX];
  char sign[PATH_MAX];
  path_of(store, call, path);
  path_of(store, "stalled", sign);
  while (access(path, F_OK) == 0) {
    mkdir(sign, 0700);
    usleep(10000);
  }
}

static void stalling_read(void* store, const sapwood_store_page* pages, size_t count,
                          uint8_t* outcomes) {
  stall(store, "read");
  read_pages(store, pages, count, outcomes);
}

static void stalling_write(void* store, const sapwood_store_page* pages, size_t count,
                           uint8_t* outcomes) {
  stall(store, "write");
  write_pages(store, pages, count, outcomes);
}

static int stalling_clear(void* store) {
  stall(store, "clear");
  return clear_pages(store);
}

const sapwood_store_interface* sapwood_store(void) {
  static sapwood_store_interface functions;
  functions = *folder_store_functions();
  functions.read = stalling_read;
  functions.write = stalling_write;
  functions.clear = stalling_clear;
  return &functions;
}
