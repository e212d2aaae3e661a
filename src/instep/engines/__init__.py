"""The strategies that run on another engine: DDP, FSDP2, DeepSpeed and Horovod."""
