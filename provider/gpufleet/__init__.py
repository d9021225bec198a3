"""The provider half of gpufleet. Programs import `pulumi_gpufleet`; nothing here is public."""
