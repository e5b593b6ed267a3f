"""`minimoment convert`: a Trainer's checkpoint, rewritten for a stock optimizer."""
