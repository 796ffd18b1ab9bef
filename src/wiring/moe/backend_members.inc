  virtual std::unique_ptr<ActivationOp> bind_activation(const Activation& activation) = 0;
  virtual std::unique_ptr<RouteOp> bind_route(const RouteSpec& spec) = 0;
  virtual std::unique_ptr<ExpertsOp> bind_experts(const ExpertsSpec& spec) = 0;
