"""The backbones that `fit` and `init` choose for the model that an owner will use."""

CPU_BACKBONE = "facebook/dinov2-small"
GPU_BACKBONE = "facebook/dinov2-base"
