#include "backend/cuda/sequencer.h"

#include <utility>

namespace sapwood::cuda {

Sequencer::Work Sequencer::capture(const Work& enqueue) {
  std::vector<Work> parts;
  recording_ = &parts;
  begin_graph();
  enqueue();
  end_graph();
  recording_ = nullptr;
  return [parts = std::move(parts)] {
    for (const Work& part : parts) {
      part();
    }
  };
}

void Sequencer::between_graphs(Work work) {
  if (recording_ == nullptr || !allows_cuts_) {
    work();
    return;
  }
  end_graph();
  recording_->push_back(std::move(work));
  begin_graph();
}

// A graph that is not cut takes the events in as edges.
Sequencer::Work Sequencer::aside(const Work& enqueue) {
  if (!second_.stream) {
    open_second_stream();
  }
  cudaEvent_t end = second_.ends[second_.uses++ % kMaxAside].get();
  between_graphs([this] {
    check(cudaEventRecord(second_.fork.get(), queue().stream), "forking the queue");
    check(cudaStreamWaitEvent(second_.stream.get(), second_.fork.get()), "forking the queue");
    device_.use_stream(second_.stream.get());
  });
  enqueue();
  between_graphs([this, end] {
    check(cudaEventRecord(end, queue().stream), "joining the queues");
    device_.use_stream(second_.first);
  });
  return [this, end] {
    between_graphs(
        [this, end] { check(cudaStreamWaitEvent(queue().stream, end), "joining the queues"); });
  };
}

void Sequencer::begin_graph() const {
  check(cudaStreamBeginCapture(queue().stream, cudaStreamCaptureModeRelaxed), "starting a capture");
}

void Sequencer::end_graph() {
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(queue().stream, &graph), "ending a capture");
  size_t nodes = 0;
  check(cudaGraphGetNodes(graph, nullptr, &nodes), "ending a capture");
  if (nodes > 0) {
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph), "building a graph");
    const std::shared_ptr<CUgraphExec_st> owned(executable, cudaGraphExecDestroy);
    recording_->emplace_back([this, owned] {
      check(cudaGraphLaunch(owned.get(), queue().stream), "launching a graph");
    });
  }
  cudaGraphDestroy(graph);
}

void Sequencer::open_second_stream() {
  second_.first = queue().stream;
  second_.stream = make_urgent_stream();
  second_.fork = make_event();
  for (Event& end : second_.ends) {
    end = make_event();
  }
}

}  // namespace sapwood::cuda
