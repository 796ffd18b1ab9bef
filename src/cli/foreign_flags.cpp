#include "cli/foreign_flags.h"

namespace sapwood::cli {
namespace {

constexpr std::string_view kOwnKernels = "Sapwood picks its own kernels";
constexpr std::string_view kOwnGraphs = "Sapwood picks its own graphs";
constexpr std::string_view kOwnPlumbing = "Sapwood has its own threads, loader and links";

constexpr IgnoredFlags kIgnored[] = {
    {"attention-backend prefill-attention-backend decode-attention-backend mm-attention-backend "
     "sampling-backend moe-runner-backend model-impl torch-compile-max-bs "
     "triton-attention-num-kv-splits",
     Arity::kOne, kOwnKernels},
    {"enable-torch-compile disable-flashinfer-autotune disable-shared-experts-fusion "
     "enable-flashinfer-trtllm-moe disable-flashinfer-cutlass-moe-fp4-allgather",
     Arity::kNone, kOwnKernels},
    {"disable-prefill-cuda-graph disable-cuda-graph-padding enable-piecewise-cuda-graph "
     "disable-piecewise-cuda-graph",
     Arity::kNone, kOwnGraphs},
    {"cuda-graph-max-bs-prefill", Arity::kOne, kOwnGraphs},
    {"cuda-graph-bs", Arity::kMany, kOwnGraphs},
    {"tokenizer-mode tokenizer-worker-num nccl-port "
     "log-level-http num-continuous-decode-steps",
     Arity::kOne, kOwnPlumbing},
    {"disable-custom-all-reduce enable-p2p-check enable-nccl-nvls enable-symm-mem "
     "weight-loader-disable-mmap",
     Arity::kNone, kOwnPlumbing},
    {"dcp-comm-backend deepep-config", Arity::kOne, kOwnKernels},
    {"enable-dp-lm-head", Arity::kNone, "each attention group always has its own head"},
    {"disaggregation-decode-tp disaggregation-decode-dp disaggregation-prefill-pp", Arity::kOne,
     "a server need not know its peer's ranks"},
    {"hicache-storage-key-scheme", Arity::kOne, "Sapwood has its own keys and stored format"},
    {"speculative-attention-mode speculative-draft-attention-backend "
     "speculative-moe-runner-backend",
     Arity::kOne, kOwnKernels},
    {"speculative-ngram-min-bfs-breadth speculative-ngram-capacity", Arity::kOne,
     "NGRAM looks only in the sequence itself"},
    {"speculative-use-rejection-sampling", Arity::kNone,
     "speculation always keeps the model's distribution"},
    {"grammar-backend", Arity::kOne, "constraints always run on XGrammar"},
    {"enable-response-store", Arity::kNone, "a response is stored whenever its request asks"},
    {"enable-priority-scheduling", Arity::kNone, "a request's priority always counts"},
    {"trust-remote-code", Arity::kNone, "no code in a checkpoint is ever run"},
    {"lora-backend max-lora-chunk-size", Arity::kOne, kOwnKernels},
    {"enable-memory-saver enable-weights-cpu-backup", Arity::kNone,
     "memory can always be released, and weights return from their files"},
    {"enable-mixed-chunk", Arity::kNone, "prefill and decode always share steps"},
    {"enable-cache-report", Arity::kNone, "cached tokens are always reported"},
    {"skip-server-warmup", Arity::kNone, "the server sends itself no request"},
    {"sleep-on-idle", Arity::kNone, "an idle server always sleeps"},
    {"decode-log-interval", Arity::kOne, "throughput is logged every 5 seconds"},
};

constexpr RefusedFlags kRefused[] = {
    {"enable-eplb", "moving experts between ranks"},
    {"disaggregation-ib-device", "choosing an RDMA device other than by UCX_NET_DEVICES"},
    {"torchao-config", "quantization by torchao"},
    {"radix-eviction-policy", "another eviction order", "lru"},
    {"speculative-accept-threshold-single speculative-accept-threshold-acc",
     "accepting drafts that the model would not have sampled", "1 1.0"},
    {"speculative-token-map", "a draft vocabulary from a pickle"},
    {"speculative-*", "this option of speculative decoding"},
    {"lora-eviction-policy", "another eviction order", "lru"},
    {"lora-*", "this option of LoRA"},
    {"preferred-sampling-params", "setting sampling defaults by flag"},
    {"kv-events-config", "publishing cache events"},
    {"download-dir", "a download folder other than HF_HOME"},
};

}  // namespace

std::span<const IgnoredFlags> ignored_flags() {
  return kIgnored;
}

std::span<const RefusedFlags> refused_flags() {
  return kRefused;
}

}  // namespace sapwood::cli
