#include "cli/settings.h"

#include <limits>

namespace sapwood::cli {
namespace {

constexpr int64_t kMaxInt64 = std::numeric_limits<int64_t>::max();
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int kMaxStepTokens = 1 << 20;
constexpr double kMaxGib = 100'000;

}  // namespace

// clang-format off

FlagGroup source_flags(Settings& settings) {
  ModelSource& source = settings.engine.source;
  return {"Model", {
    {"model-path model", bind::text(source.model_path, "MODEL"),
     "A folder, a GGUF file or a model on the Hugging Face hub. May be the first argument instead."},
    {"revision", bind::text(source.revision, "NAME"),
     "A branch, tag or commit of a hub model. Default: main."},
    {"tokenizer-path", bind::text(source.tokenizer_path, "MODEL"),
     "Where the tokenizer and the chat template come from. Default: the model."},
    {"chat-template", bind::text(source.chat_template, "FILE"),
     "A Jinja file to use in place of the model's chat template."},
    {"config", bind::text(settings.config_path, "FILE"),
     "A YAML file of flags, as `flag-name: value`. The command line overrides it."},
    {"log-level",
     bind::choice(settings.log_level, {{"debug", LogLevel::kDebug},
                                       {"info", LogLevel::kInfo},
                                       {"warning warn", LogLevel::kWarning},
                                       {"error critical", LogLevel::kError}}),
     "The least that is logged on standard error. The chosen kernels are listed at debug."},
  }};
}

FlagGroup loading_flags(Settings& settings) {
  EngineOptions& engine = settings.engine;
  return {"Loading", {
    {"load-format",
     bind::choice(engine.load_format, {{"auto safetensors gguf", LoadFormat::kSafetensors},
                                       {"dummy", LoadFormat::kDummy}}),
     "Whether to read the weights, or to fill them with noise from config.json alone."},
    {"weight-version", bind::text(engine.weight_version, "NAME"),
     "What replies call these weights, until an update gives another name."},
    {"quantization", bind::text(engine.quantization, "SCHEME"),
     "How weights are quantized. Default: as the checkpoint says. fp8, w8a8_fp8, w8a8_int8, "
     "experts_int8 and mxfp4 also quantize plain weights while loading."},
    {"dtype",
     bind::choice(engine.precision, {{"auto", Precision::kAuto},
                                     {"bfloat16 bf16", Precision::kBFloat16},
                                     {"float16 half", Precision::kFloat16},
                                     {"float32 float", Precision::kFloat32}}),
     "The type of weights and cache. All but float32, which needs the CPU, run as bfloat16."},
    {"context-length", bind::integer(engine.context_tokens, 1),
     "The most tokens in one sequence. Default: the model's own, which only LongRoPE can exceed."},
    {"json-model-override-args", bind::json_object(engine.config_overrides),
     "Keys that replace those of config.json."},
    {"is-embedding", bind::toggle(engine.is_embedding),
     "Serve a language model's embeddings, not its text. Encoders and classifiers need no flag."},
    {"skip-tokenizer-init", bind::toggle(engine.skip_tokenizer),
     "Load no tokenizer: prompts and replies are token ids."},
    {"random-seed", bind::integer(engine.seed, 0, kMaxInt64),
     "Seeds dummy weights, and requests that bring no seed. Default: such requests never repeat."},
  }};
}

FlagGroup device_flags(Settings& settings) {
  EngineOptions& engine = settings.engine;
  return {"Device", {
    {"device",
     bind::choice(engine.device, {{"auto", Device::kAuto},
                                  {"cuda", Device::kCuda},
                                  {"cpu", Device::kCpu},
                                  {"ref", Device::kRef}}),
     "The back end. Auto is the GPU if one can be used, else the CPU; ref is the slow reference."},
    {"base-gpu-id", bind::integer(engine.device_index, 0, 1023),
     "Which of the visible GPUs to use, or the first rank's."},
    {"cpu-offload-gb", bind::number(engine.offload_gib, 0, kMaxGib),
     "GiB of the weights to keep in host memory, routed experts first. The GPU reads them there."},
    {"threads", bind::integer(engine.threads, 0, 4096),
     "Threads of each rank on the CPU; 0 divides as many as affinity and quota allow."},
    {"cuda-graph-max-bs cuda-graph-max-bs-decode", bind::integer(engine.max_graph_rows, 0),
     "The largest batch that decodes through a CUDA graph."},
    {"disable-cuda-graph disable-decode-cuda-graph", bind::toggle(engine.disable_graphs),
     "Launch every kernel by itself."},
    {"enable-deterministic-inference", bind::toggle(engine.deterministic),
     "Give a request the same bits in any batch, however it is chunked or cached."},
    {"tuning-path", bind::text(engine.tuning_path, "FOLDER"),
     "Where `sapwood tune` keeps its tables. Default: ~/.cache/sapwood/tuning."},
    {"enable-cpu-graph", bind::toggle(engine.graphs_on_host),
     "Pad and replay steps on the CPU as on a GPU. It gains nothing, and is for tests."},
  }};
}

FlagGroup cache_flags(Settings& settings) {
  EngineOptions& engine = settings.engine;
  return {"Cache", {
    {"max-total-tokens", bind::integer(engine.max_cache_tokens, 1, int64_t{1} << 40),
     "The most tokens that the KV cache holds. Default: as memory allows on a GPU; 2 GiB or one "
     "full context on the CPU."},
    {"mem-fraction-static", bind::number(engine.memory_fraction, 0.001, 1),
     "The share of the device's memory that the server may take. Default: all but 1 GiB of what is "
     "free on a GPU."},
    {"kv-cache-dtype",
     bind::choice(engine.cache_type, {{"auto", CacheType::kAuto},
                                      {"bfloat16 bf16", CacheType::kBFloat16},
                                      {"fp8_e4m3", CacheType::kFp8},
                                      {"fp8_e5m2", CacheType::kFp8E5M2}}),
     "The type of cached keys and values. Auto follows --dtype; FP8 holds about twice the tokens."},
    {"page-size", bind::integer(engine.page_tokens, 1, 256),
     "Tokens in a cache page, a power of two. Prefixes are shared in whole pages."},
    {"disable-radix-cache", bind::toggle(engine.disable_prefix_cache),
     "Share no prefixes between requests."},
  }};
}

FlagGroup scheduling_flags(Settings& settings) {
  EngineOptions& engine = settings.engine;
  return {"Scheduling", {
    {"max-running-requests", bind::integer(engine.max_running_requests, 1, 65536),
     "The most requests in one step. Default: 1024 on a GPU, 64 on the CPU."},
    {"max-queued-requests", bind::integer(engine.max_queued_requests, 1),
     "The most requests that may wait. Further ones get a 503."},
    {"chunked-prefill-size", bind::integer(engine.chunk_tokens, -1, kMaxStepTokens),
     "The most tokens in one step. With -1, only prompts longer than --max-prefill-tokens are "
     "split. Default: 8192 on a GPU, 512 on the CPU."},
    {"max-prefill-tokens", bind::integer(engine.max_prefill_tokens, 1, kMaxStepTokens),
     "A second bound on the tokens in one step. Default, if it is the only one: 16384 on a GPU, "
     "4096 on the CPU."},
    {"schedule-policy",
     bind::choice(engine.policy, {{"fcfs", SchedulePolicy::kFirstCome},
                                  {"lpm", SchedulePolicy::kLongestPrefix},
                                  {"dfs-weight", SchedulePolicy::kHeaviestBranch},
                                  {"lof", SchedulePolicy::kLongestOutput},
                                  {"random", SchedulePolicy::kRandom}}),
     "Which waiting request goes first: the oldest, the longest cached prefix, the most wanted "
     "branch of the prefix tree, the longest output, or any."},
    {"schedule-conservativeness", bind::number(engine.conservativeness, 0, 1000),
     "Scales the growth expected of running requests. Less admits more, and retracts more often."},
    {"disable-overlap-schedule", bind::toggle(engine.disable_overlap),
     "Do not plan the next step while the GPU runs this one."},
    {"enable-cpu-overlap-schedule", bind::toggle(engine.overlap_on_host),
     "Keep two steps in flight on the CPU as on a GPU. It gains nothing, and is for tests."},
  }};
}

FlagGroup http_flags(Settings& settings) {
  ServerOptions& server = settings.server;
  return {"HTTP", {
    {"host", bind::text(server.host, "ADDRESS"),
     "The address to listen on."},
    {"port", bind::integer(server.port, 0, 65535),
     "The port to listen on; 0 is any free one."},
    {"served-model-name", bind::text(server.served_model_name, "NAME"),
     "The model's name in the API. Default: its path."},
    {"api-key", bind::secret(server.api_key),
     "The bearer token that clients must send, and that `bench --url` sends."},
    {"admin-api-key", bind::secret(server.admin_api_key),
     "The bearer token for routes that change the server. Default: the API key."},
    {"stream-interval", bind::integer(server.stream_interval, 1),
     "Tokens between the events of a stream."},
    {"incremental-streaming-output", bind::toggle(server.incremental_streaming_output),
     "Make /generate stream what is new, in place of all so far."},
    {"sampling-defaults",
     bind::choice(server.sampling_defaults, {{"model", SamplingDefaults::kModel},
                                             {"openai", SamplingDefaults::kOpenAi}}),
     "Whether sampling settings that a chat leaves unset come from generation_config.json."},
    {"default-chat-template-kwargs", bind::json_object(server.default_chat_template_kwargs),
     "Variables for the chat template, which a request's chat_template_kwargs override."},
    {"tool-call-parser", bind::text(server.tool_call_parser, "NAME"),
     "The format of the model's tool calls. Default: auto, which the chat template decides."},
    {"reasoning-parser", bind::text(server.reasoning_parser, "NAME"),
     "The format of the model's reasoning. Default: auto, which the chat template decides."},
    {"allow-auto-truncate", bind::toggle(server.allow_auto_truncate),
     "Cut a prompt that is too long, in place of refusing it."},
    {"log-requests", bind::toggle(server.log_requests),
     "Log a line for each request."},
    {"enable-metrics", bind::toggle(server.enable_metrics),
     "Serve Prometheus metrics at /metrics."},
    {"watchdog-timeout", bind::number(server.watchdog_seconds, 0, 1e9),
     "Exit if the engine has requests and makes no progress for this many seconds; 0 is never."},
    {"file-storage-path", bind::text(server.file_storage_path, "FOLDER"),
     "Where files and batches are kept across restarts. Default: a temporary folder."},
  }};
}

FlagGroup chat_flags(Settings& settings) {
  ChatOptions& chat = settings.chat;
  return {"Chat", {
    {"system-prompt", bind::text(chat.system_prompt, "TEXT"),
     "The system message. Default: the template's own."},
    {"chat-template-kwargs default-chat-template-kwargs",
     bind::json_object(chat.template_variables),
     "Variables for the chat template, such as enable_thinking."},
    {"max-tokens", bind::integer(chat.max_tokens, 1),
     "The longest reply. Default: as the context allows."},
    {"temperature", bind::number(chat.temperature, 0, 100),
     "0 is greedy. Default: the model's generation_config.json."},
    {"top-p", bind::number(chat.top_p, 0.001, 1),
     "Default: the model's generation_config.json."},
  }};
}

FlagGroup batch_flags(Settings& settings) {
  return {"Batch", {
    {"input-file i", bind::text(settings.batch.input_path, "FILE"),
     "The requests, in OpenAI's batch format."},
    {"output-file o", bind::text(settings.batch.output_path, "FILE"),
     "Where the answers go, in the same order."},
  }};
}

FlagGroup bench_flags(Settings& settings) {
  bench::Workload& workload = settings.bench.workload;
  bench::Sweep& sweep = settings.bench.sweep;
  return {"Benchmark", {
    {"url base-url", bind::text(settings.bench.url, "URL"),
     "Measure this server, such as http://127.0.0.1:30000, in place of loading a model."},
    {"input-len random-input-len", bind::integer(workload.input_tokens, 1, 1 << 24),
     "Random token ids in each prompt."},
    {"output-len random-output-len", bind::integer(workload.output_tokens, 1, 1 << 24),
     "Tokens to generate for each prompt."},
    {"num-prompts", bind::integer(workload.requests, 1, 1 << 24),
     "Requests to measure, in each turn."},
    {"num-turns num-rounds", bind::integer(workload.turns, 1, 1 << 16),
     "Turns of each conversation. A turn resends the history and adds --input-len new tokens."},
    {"max-concurrency", bind::integer(workload.max_concurrency, 1),
     "The most requests open at once. Default: all."},
    {"request-rate", bind::number(workload.requests_per_second, 0.001, kInfinity),
     "Requests a second, as a Poisson process. Default: all at once."},
    {"sweep-concurrency", bind::numbers(sweep.concurrencies, "N,N...", bind::parse_integer, 1, 1 << 24),
     "Measure once with each of these as --max-concurrency."},
    {"sweep-request-rate", bind::numbers(sweep.rates, "X,X...", bind::parse_number, 0.001, 1e9),
     "Measure once with each of these as --request-rate."},
    {"plot", bind::text(sweep.plot_path, "FILE"),
     "Draw a sweep's latency against its throughput, as SVG."},
    {"warmup-requests", bind::integer(settings.bench.warmup_requests, 0, 1 << 24),
     "Requests to run first, unmeasured, with at most 32 output tokens."},
    {"temperature", bind::number(workload.temperature, 0, 100),
     "0 is greedy."},
    {"seed", bind::integer(workload.seed, 0, kMaxInt64),
     "Seeds the prompts and their times of arrival."},
    {"json", bind::toggle(settings.bench.json),
     "Print the report as JSON."},
  }};
}

FlagGroup plan_flags(Settings& settings) {
  PlanOptions& plan = settings.plan;
  return {"Plan", {
    {"gpu", bind::text(plan.device.gpu, "NAME"),
     "A GPU to plan for, such as H100. Default: the device that `serve` would use here."},
    {"memory-gb", bind::number(plan.device.memory_gib, 0.001, kMaxGib),
     "GiB of memory to plan for, in place of the device's own."},
    {"json", bind::toggle(plan.json),
     "Print the plan as JSON."},
  }};
}

// clang-format on

}  // namespace sapwood::cli
