"""The PyTorch device that training uses: a GPU if one is available."""

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
