"""From voxels to denoised regional series. Arrays in, arrays out."""
