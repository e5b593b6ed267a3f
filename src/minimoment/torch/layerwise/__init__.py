"""`minimoment.layerwise`: exact accumulation and clipping, with one block's gradients alive."""
