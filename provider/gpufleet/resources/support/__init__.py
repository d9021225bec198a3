"""What the resources share. Pulumi's state names none of these modules."""
