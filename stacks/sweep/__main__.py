"""A learning-rate sweep on AWS: a bucket and a key that may write to it, GPU nodes, and a run for each rate.

cd stacks/sweep
pulumi stack init dev
pulumi config set aws:region us-east-1
pulumi up
"""

import pulumi
import pulumi_aws as aws

from pulumi_gpufleet import Fleet, Scheduler

region = pulumi.Config("aws").require("region")

# Ordinary Pulumi resources.
results = aws.s3.Bucket("results")  # `pulumi destroy` deletes it only once you have emptied it
writer = aws.iam.User("writer")
may_write = aws.iam.UserPolicy(
    "may-write",
    user=writer.name,
    policy=pulumi.Output.json_dumps(
        {
            "Version": "2012-10-17",
            "Statement": [
                {
                    "Effect": "Allow",
                    "Action": "s3:PutObject",
                    "Resource": pulumi.Output.concat(results.arn, "/*"),
                }
            ],
        }
    ),
)
key = aws.iam.AccessKey("writer", user=may_write.user)  # so that no job starts before it may write

# Arguments take the forms of a stack file, and any value may be another resource's output.
gpus = Fleet(
    "gpus",
    {"nodes": 3, "resources": {"gpu": "L4:1"}, "tags": {"results": results.bucket}},
    backends={"aws": {"regions": [region]}},
    budget=5,
)

sweep = Scheduler(
    "sweep",
    fleets=[gpus],
    # These are encrypted in the state, and a new value restarts no job.
    secrets={"KEY_ID": key.id, "KEY": key.secret},
    jobs={
        "train": {
            "matrix": {"RATE": ["1e-5", "1e-4", "1e-3"]},
            "resources": {"gpu": 1},
            "env": {
                "BUCKET": results.bucket,
                "AWS_ACCESS_KEY_ID": "${{ secrets.KEY_ID }}",
                "AWS_SECRET_ACCESS_KEY": "${{ secrets.KEY }}",
            },
            "commands": [
                'echo "rate $RATE on GPU $CUDA_VISIBLE_DEVICES" > result.txt',  # your training goes here
                'aws s3 cp result.txt "s3://$BUCKET/$RATE.txt"',
            ],
        }
    },
)

pulumi.export("bucket", results.bucket)
pulumi.export("hourly_cost", gpus.hourly_cost)
pulumi.export("jobs", sweep.jobs)
