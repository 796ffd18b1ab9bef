  virtual std::unique_ptr<RecurrenceOp> bind_recurrence(const RecurrenceSpec& spec) = 0;
  virtual std::unique_ptr<OutputGateOp> bind_output_gate(const OutputGateSpec& spec) = 0;
  virtual std::unique_ptr<StreamWeightsOp> bind_stream_weights(const StreamWeightsSpec& spec) = 0;
  virtual std::unique_ptr<StreamMixOp> bind_stream_mix(int width) = 0;
