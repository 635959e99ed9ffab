{
  description = "Builds the CPU variant of all-reduce-hbm with kernel-builder";

  inputs.kernel-builder.url = "github:huggingface/kernels";

  outputs =
    inputs:
    inputs.kernel-builder.lib.genKernelFlakeOutputs {
      self = inputs.self;
      path = ./.;
    };
}
