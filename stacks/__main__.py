import pulumi_gpufleet

pulumi_gpufleet.from_config()
