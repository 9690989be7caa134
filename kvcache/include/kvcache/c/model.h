#ifndef KVCACHE_C_MODEL_H_
#define KVCACHE_C_MODEL_H_

/* From a model's architecture to its cache groups. */

#include "kvcache/c/capacity.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

typedef struct kvcache_model kvcache_model;

typedef struct {
  size_t size;
  const char* format;
  const char* value_format;
  const char* window_format;
  const char* indexer_format;
  int32_t state_dtype;     /* 0 for KVCACHE_FP32. */
  int32_t tensor_parallel; /* 0 for 1. */
  int64_t keep_first;
  int64_t keep_recent;
  const char* keep_format; /* Null for "bf16". */
  int64_t rows_per_page;   /* 0 for 64. */
  int32_t draft_layers;
  int32_t state_in_place;
} kvcache_model_options;

kvcache_status kvcache_model_preset(const char* name, const kvcache_model_options* options,
                                    kvcache_model** model);
/* `json` is the bytes of a config.json. A `json_size` of 0 is for a terminated string. */
kvcache_status kvcache_model_from_config(const char* json, size_t json_size,
                                         const kvcache_model_options* options,
                                         kvcache_model** model);
void kvcache_model_destroy(kvcache_model* model);
/* What the reader had to guess, as sentences that live as long as the model. */
kvcache_status kvcache_model_assumptions(const kvcache_model* model, const char* const** sentences,
                                         size_t* count);
kvcache_status kvcache_model_site_of(const kvcache_model* model, int32_t layer, const char* name,
                                     int32_t* group, int32_t* layer_in_group);
kvcache_status kvcache_model_fit(kvcache_model* model, const kvcache_budget* budget,
                                 kvcache_capacity* capacity);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_MODEL_H_ */
