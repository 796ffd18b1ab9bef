  std::unique_ptr<RecurrenceOp> bind_recurrence(const RecurrenceSpec& spec) override {
    return make_recurrence(workers_, spec, options());
  }
  std::unique_ptr<OutputGateOp> bind_output_gate(const OutputGateSpec& spec) override {
    return make_output_gate(workers_, spec);
  }
  std::unique_ptr<StreamWeightsOp> bind_stream_weights(const StreamWeightsSpec& spec) override {
    return make_stream_weights(workers_, spec);
  }
  std::unique_ptr<StreamMixOp> bind_stream_mix(int width) override {
    return make_stream_mix(workers_, width);
  }
