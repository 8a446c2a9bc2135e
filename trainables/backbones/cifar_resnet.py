"""He et al.'s (2016) ResNet-32 for 32-pixel images, as an encoder. An exported model carries a copy of this file."""

from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

STAGE_CHANNELS = (16, 32, 64)
BLOCKS_PER_STAGE = 5


def conv_and_norm(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    """Make a 3 × 3 convolution with He's initialisation, and its batch norm."""
    conv = nn.Conv2d(in_channels, out_channels, kernel_size=3, stride=stride, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


class ResidualBlock(nn.Module):
    """Where a block widens, it halves the image. Its shortcut then skips pixels and adds channels of zeros."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.new_channels = out_channels - in_channels
        self.first = conv_and_norm(in_channels, out_channels, stride=2 if self.new_channels else 1)
        self.second = conv_and_norm(out_channels, out_channels)

    def forward(self, inputs: Tensor) -> Tensor:
        shortcut = inputs
        if self.new_channels:
            shortcut = functional.pad(inputs[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.new_channels))
        return (self.second(self.first(inputs).relu_()) + shortcut).relu_()


class CifarResNet(nn.Sequential):
    """From normalised pixels to 64 features."""

    def __init__(self) -> None:
        channels = STAGE_CHANNELS[0]
        layers: list[nn.Module] = [conv_and_norm(3, channels), nn.ReLU(inplace=True)]
        for stage_channels in STAGE_CHANNELS:
            for _ in range(BLOCKS_PER_STAGE):
                layers.append(ResidualBlock(channels, stage_channels))
                channels = stage_channels
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def load_encoder(folder: str) -> nn.Module:
    """Load an exported model's `backbone` folder."""
    encoder = CifarResNet()
    encoder.load_state_dict(load_file(f"{folder}/model.safetensors"))
    return encoder
