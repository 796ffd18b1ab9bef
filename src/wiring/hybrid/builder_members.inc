  std::unique_ptr<RecurrenceOp> bind_recurrence(const RecurrenceSpec& spec) const {
    return labeled(backend_.bind_recurrence(spec), "recurrence");
  }
  std::unique_ptr<OutputGateOp> bind_output_gate(const OutputGateSpec& spec) const {
    return labeled(backend_.bind_output_gate(spec), "output gate");
  }
  std::unique_ptr<StreamWeightsOp> bind_stream_weights(const StreamWeightsSpec& spec) const {
    return labeled(backend_.bind_stream_weights(spec), "stream weights");
  }
  std::unique_ptr<StreamMixOp> bind_stream_mix(int width) const {
    return labeled(backend_.bind_stream_mix(width), "stream mix");
  }
