"""Moving a prompt's state from a prefill replica to the target that decodes, as it is made."""
