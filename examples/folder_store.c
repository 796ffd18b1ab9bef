// A `dynamic` storage back end that keeps each page as a file in one folder, with no size cap.
//
//   cc -O2 -shared -fPIC -I src/tiers/store examples/folder_store.c -o folder_store.so
//   sapwood serve MODEL --enable-hierarchical-cache --hicache-storage-backend dynamic
//     --hicache-storage-backend-extra-config
//     '{"library": "./folder_store.so", "options": {"folder": "/var/cache/pages"}}'
#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "plugin.h"

typedef struct {
  char folder[1024];
} folder_store;

static void path_of(const folder_store* store, const char* key, char path[PATH_MAX]) {
  snprintf(path, PATH_MAX, "%s/%s", store->folder, key);
}

static void* open_store(const char* options, char* error, size_t error_size) {
  folder_store* store = calloc(1, sizeof *store);
  // The options come as compact JSON. A library with more of them would use a parser.
  if (store == NULL || sscanf(options, "{\"folder\":\"%1023[^\"]", store->folder) != 1) {
    snprintf(error, error_size, "the options must be {\"folder\": PATH}");
  } else if (mkdir(store->folder, 0700) != 0 && errno != EEXIST) {
    snprintf(error, error_size, "%s: %s", store->folder, strerror(errno));
  } else {
    return store;
  }
  free(store);
  return NULL;
}

static void find_pages(void* store, const char* const* keys, size_t count, uint8_t* outcomes) {
  char path[PATH_MAX];
  for (size_t index = 0; index < count; ++index) {
    path_of(store, keys[index], path);
    if (access(path, R_OK) == 0) {
      outcomes[index] = SAPWOOD_STORE_DONE;
    }
  }
}

static uint8_t read_page(const folder_store* store, const sapwood_store_page* page) {
  char path[PATH_MAX];
  path_of(store, page->key, path);
  FILE* file = fopen(path, "rbe");
  if (file == NULL) {
    return SAPWOOD_STORE_MISSED;
  }
  size_t size = 0;
  for (size_t index = 0; index < page->range_count; ++index) {
    size += fread(page->ranges[index].data, 1, page->ranges[index].size, file);
  }
  const int whole = size == page->size && fgetc(file) == EOF;
  fclose(file);
  return whole ? SAPWOOD_STORE_DONE : SAPWOOD_STORE_DAMAGED;
}

// Writes under another name and renames, so that no reader sees half a page.
static uint8_t write_page(const folder_store* store, const sapwood_store_page* page) {
  char draft[PATH_MAX];
  path_of(store, "sapwood-draft-XXXXXX", draft);
  FILE* file = fdopen(mkstemp(draft), "wb");
  if (file == NULL) {
    return SAPWOOD_STORE_MISSED;
  }
  size_t size = 0;
  for (size_t index = 0; index < page->range_count; ++index) {
    size += fwrite(page->ranges[index].data, 1, page->ranges[index].size, file);
  }
  char path[PATH_MAX];
  path_of(store, page->key, path);
  if (fclose(file) == 0 && size == page->size && rename(draft, path) == 0) {
    return SAPWOOD_STORE_DONE;
  }
  unlink(draft);
  return SAPWOOD_STORE_MISSED;
}

static void read_pages(void* store, const sapwood_store_page* pages, size_t count,
                       uint8_t* outcomes) {
  for (size_t index = 0; index < count; ++index) {
    outcomes[index] = read_page(store, &pages[index]);
  }
}

static void write_pages(void* store, const sapwood_store_page* pages, size_t count,
                        uint8_t* outcomes) {
  for (size_t index = 0; index < count; ++index) {
    outcomes[index] = write_page(store, &pages[index]);
  }
}

static void erase_pages(void* store, const char* const* keys, size_t count) {
  char path[PATH_MAX];
  for (size_t index = 0; index < count; ++index) {
    path_of(store, keys[index], path);
    unlink(path);
  }
}

static int clear_pages(void* store) {
  DIR* folder = opendir(((folder_store*)store)->folder);
  if (folder == NULL) {
    return errno;
  }
  int error = 0;
  for (const struct dirent* entry = readdir(folder); entry != NULL; entry = readdir(folder)) {
    const int is_ours = strncmp(entry->d_name, "sapwood-", strlen("sapwood-")) == 0;
    if (is_ours && unlinkat(dirfd(folder), entry->d_name, 0) != 0 && errno != ENOENT) {
      error = errno;
    }
  }
  closedir(folder);
  return error;
}

const sapwood_store_interface* sapwood_store(void) {
  static const sapwood_store_interface functions = {
      .version = SAPWOOD_STORE_VERSION,
      .open = open_store,
      .close = free,
      .find = find_pages,
      .read = read_pages,
      .write = write_pages,
      .erase = erase_pages,
      .clear = clear_pages,
  };
  return &functions;
}
