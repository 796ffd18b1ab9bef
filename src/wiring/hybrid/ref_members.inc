  std::unique_ptr<RecurrenceOp> bind_recurrence(const RecurrenceSpec& spec) override {
    return make_recurrence(spec);
  }
  std::unique_ptr<OutputGateOp> bind_output_gate(const OutputGateSpec& spec) override {
    return make_output_gate(spec);
  }
  std::unique_ptr<StreamWeightsOp> bind_stream_weights(const StreamWeightsSpec& spec) override {
    return make_stream_weights(spec);
  }
  std::unique_ptr<StreamMixOp> bind_stream_mix(int width) override {
    return make_stream_mix(width);
  }
