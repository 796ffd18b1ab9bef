// The C interface of a `dynamic` storage back end: a shared library that keeps bytes under keys.
// It needs no other header of Sapwood's. examples/folder_store.c implements it.
//
// Sapwood checks all that it reads, so a library may lose or damage anything. It must be safe to
// call from several threads at once, must bound its own waits, and may not touch a range after the
// call that passed it has returned.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SAPWOOD_STORE_VERSION 1

// `outcomes` has one of these for each key or page, and starts as SAPWOOD_STORE_MISSED.
#define SAPWOOD_STORE_MISSED 0   // absent, or a failure
#define SAPWOOD_STORE_DONE 1     // found, read whole or written whole
#define SAPWOOD_STORE_DAMAGED 2  // of `read`: the stored size is not the page's

typedef struct {
  void* data;
  size_t size;
} sapwood_store_range;

// A page's bytes are its ranges in order. It may be read in other cuts than it was written in.
typedef struct {
  const char* key;  // at most 127 of a-z, 0-9 and '-'
  const sapwood_store_range* ranges;
  size_t range_count;
  size_t size;  // of all ranges
} sapwood_store_page;

typedef struct {
  uint32_t version;  // SAPWOOD_STORE_VERSION

  // `options` is a JSON object. On failure, writes a message into `error` and returns NULL.
  void* (*open)(const char* options, char* error, size_t error_size);
  void (*close)(void* store);

  void (*find)(void* store, const char* const* keys, size_t count, uint8_t* outcomes);
  void (*read)(void* store, const sapwood_store_page* pages, size_t count, uint8_t* outcomes);
  void (*write)(void* store, const sapwood_store_page* pages, size_t count, uint8_t* outcomes);
  void (*erase)(void* store, const char* const* keys, size_t count);
  int (*clear)(void* store);  // 0 on success
} sapwood_store_interface;

// The one symbol that the library exports.
__attribute__((visibility("default"))) const sapwood_store_interface* sapwood_store(void);

#ifdef __cplusplus
}
#endif
