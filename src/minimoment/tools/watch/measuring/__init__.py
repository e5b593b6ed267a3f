"""From the tensors of a step to a `Reading`, with no copy of any and no wait for the device."""
