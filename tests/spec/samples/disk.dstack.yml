type: volume
name: scratch
backend: gcp
region: europe-west4
size: 1TB
auto_cleanup_duration: off
