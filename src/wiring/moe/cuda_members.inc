  std::unique_ptr<ActivationOp> bind_activation(const Activation& activation) override {
    return cuda::bind_activation(context_, activation);
  }
  std::unique_ptr<RouteOp> bind_route(const RouteSpec& spec) override {
    return cuda::bind_route(context_, spec);
  }
  std::unique_ptr<ExpertsOp> bind_experts(const ExpertsSpec& spec) override {
    return cuda::bind_experts(context_, spec);
  }
