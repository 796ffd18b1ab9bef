  std::unique_ptr<ActivationOp> bind_activation(const Activation&) override {
    throw StartupError("the CUDA back end has no kernel for this activation");
  }
  std::unique_ptr<RouteOp> bind_route(const RouteSpec&) override {
    throw StartupError("the CUDA back end has no kernels for experts");
  }
  std::unique_ptr<ExpertsOp> bind_experts(const ExpertsSpec&) override {
    throw StartupError("the CUDA back end has no kernels for experts");
  }
