"""Run outside the checkout: an installed jaxbuf offloads to disk and resumes from a checkpoint."""

import pathlib
import sys

import jax
import numpy as np

import jaxbuf

package = pathlib.Path(jaxbuf.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()

buffer = jaxbuf.Buffer(1000, storage=jaxbuf.Disk("replay", device_steps=100))
state = buffer.extend(buffer.init({"number": 0}), {"number": np.arange(2500)})
jaxbuf.save("checkpoint", buffer, state)
buffer.close(state)
state = jaxbuf.restore("checkpoint", buffer, {"number": 0})
_, batch = buffer.sample(state, jax.random.key(0), 30_000)
assert set(batch.data["number"].tolist()) == set(range(1500, 2500))
assert "jaxbuf_reader" in jax.jit(buffer.clear).lower(state).as_text(), "no native library"
buffer.close(state)
print(f"{package} works")
