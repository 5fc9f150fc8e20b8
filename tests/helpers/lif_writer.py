"""Write a Leica LIF file that holds one z-stack."""

import struct

import numpy as np

CHANNEL_TAGS = {"grey": 0, "red": 1, "green": 2, "blue": 3}


def write_lif(path, stack, channels, padding_px=0, pixel_size_um=(0.5, 0.5), step_um=2.0):
    """Write `stack`, of shape (plane, y, x, sample). `channels` names the samples in their stored order."""
    plane_count, height, width, sample_count = stack.shape
    padded_stack = np.pad(stack, ((0, 0), (0, 0), (0, padding_px), (0, 0)))
    channel_xml = "".join(
        f'<ChannelDescription DataType="0" ChannelTag="{CHANNEL_TAGS[name]}" Resolution="8" NameOfMeasuredQuantity=""'
        f' Min="0" Max="255" Unit="" LUTName="{name}" IsLUTInverted="0" BytesInc="{index}" BitInc="0"/>'
        for index, name in enumerate(channels)
    )
    axes = zip((width, height, plane_count), (*pixel_size_um, step_um), padded_stack.strides[2::-1], strict=True)
    dimension_xml = "".join(
        f'<DimensionDescription DimID="{index + 1}" NumberOfElements="{count}" Origin="0"'
        f' Length="{(count - 1) * size_um * 1e-6}" Unit="m" BytesInc="{stride}" BitInc="0"/>'
        for index, (count, size_um, stride) in enumerate(axes)
    )
    header = (
        '<LMSDataContainerHeader Version="2"><Element Name="project"><Children><Element Name="scan"><Data><Image>'
        f"<ImageDescription><Channels>{channel_xml}</Channels><Dimensions>{dimension_xml}</Dimensions>"
        f'</ImageDescription></Image></Data><Memory Size="{padded_stack.nbytes}" MemoryBlockID="MemBlock_1"/>'
        "</Element></Children></Element></LMSDataContainerHeader>"
    )
    assert sample_count == len(channels)
    block_id = "MemBlock_1"
    path.write_bytes(
        struct.pack("<IIBI", 0x70, 2 * len(header) + 5, 0x2A, len(header))
        + header.encode("utf-16-le")
        + struct.pack("<IIBQBI", 0x70, 2 * len(block_id) + 14, 0x2A, padded_stack.nbytes, 0x2A, len(block_id))
        + block_id.encode("utf-16-le")
        + padded_stack.tobytes()
    )
