"""ResNet-18 and ResNet-50 (He et al., 2015), with each bottleneck's stride on its 3x3 layer."""

from torch import Tensor, nn

CLASSES = 1000
BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            shapes = [(inputs, width, 1), (width, width, 3, stride), (width, self.outputs, 1)]
        else:
            shapes = [(inputs, width, 3, stride), (width, width, 3)]
        layers = [layer for shape in shapes for layer in (convolution(*shape), nn.ReLU(inplace=True))]
        self.residual = nn.Sequential(*layers[:-1])
        same = stride == 1 and inputs == self.outputs
        self.shortcut = nn.Identity() if same else convolution(inputs, self.outputs, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return self.residual(features).add_(self.shortcut(features)).relu_()


def resnet(depth: int) -> nn.Module:
    layers, channels = [convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, count in enumerate(BLOCKS[depth]):
        for number in range(count):
            block = Block(channels, 64 << stage, 2 if stage and not number else 1, bottleneck=depth >= 50)
            layers.append(block)
            channels = block.outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES))
