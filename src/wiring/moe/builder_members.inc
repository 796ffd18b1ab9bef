  std::unique_ptr<ActivationOp> bind_activation(const Activation& activation) const {
    return labeled(backend_.bind_activation(activation), "activation");
  }
  std::unique_ptr<RouteOp> bind_route(const RouteSpec& spec, std::string label) const {
    return labeled(backend_.bind_route(spec), std::move(label));
  }
  std::unique_ptr<ExpertsOp> bind_experts(const ExpertsSpec& spec, std::string label) const {
    return labeled(backend_.bind_experts(spec), std::move(label));
  }
