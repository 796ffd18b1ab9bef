  std::unique_ptr<RecurrenceOp> bind_recurrence(const RecurrenceSpec& spec) override {
    return cuda::bind_recurrence(context_, spec);
  }
  std::unique_ptr<OutputGateOp> bind_output_gate(const OutputGateSpec& spec) override {
    return cuda::bind_output_gate(context_, spec);
  }
  std::unique_ptr<StreamWeightsOp> bind_stream_weights(const StreamWeightsSpec& spec) override {
    return cuda::bind_stream_weights(context_, spec);
  }
  std::unique_ptr<StreamMixOp> bind_stream_mix(int width) override {
    return cuda::bind_stream_mix(context_, width);
  }
