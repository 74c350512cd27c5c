"""What mnistlab is measured against: the scripts that a careful PyTorch user would write instead."""
