"""What every slice of the settings has in common."""

from pydantic import BaseModel, ByteSize, ConfigDict, Field


class Slice(BaseModel):
    """A group of settings. A field's description is its help text and its line in the manual."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, allow_inf_nan=False)


class ResourceSettings(Slice):
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N.")
    memory: ByteSize = Field(
        ByteSize(4 * 10**9), ge=10**6, description="Memory for planning, building and publishing, such as 4GB."
    )
    seed: int = Field(0, ge=0, description="Seed for samples and training.")
