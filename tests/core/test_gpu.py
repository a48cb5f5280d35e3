"""What only a GPU can show. `make test-gpu` runs it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jobs import mpiexec, script, spmd_run
from oracles import KINDS, assert_same_bits, values

import spmd
from spmd.kernels.math.ufuncs import is_same_on_any_device
from spmd.random import Generator, normal32_at, normal_at, uniform32x4_at, uniform_at, words_at

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]
UFUNCS = sorted({each for each in vars(np).values() if isinstance(each, np.ufunc) and not each.signature}, key=repr)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def hostile(dtype, seed):
    drawn = np.concatenate([values(seed, 150, dtype, kind) for kind in KINDS])
    if dtype.kind in "iu":
        drawn[-4:] = np.array([np.iinfo(dtype).min, -1, 0])[[seed, 0, 2, 1]].astype(dtype)
    return drawn[np.random.default_rng(0).permutation(len(drawn))]


def on_both(function, *arrays):
    x = [spmd.distribute(array) for array in arrays]
    results = function(*x), function(*(each.to_device("cpu") for each in x))
    for on_gpu, on_cpu in zip(*results) if isinstance(results[0], tuple) else [results]:
        try:
            assert_same_bits(on_gpu.gather(), on_cpu.gather())
        except AssertionError as error:
            error.add_note(f"for the {on_cpu.dtype} result")
            raise


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_ufuncs_that_declare_it_give_the_cpus_bits(ufunc):
    failures = []
    for loop in ufunc.types:
        codes = loop.partition("->")[0]
        if set(codes) <= set("?bIlLefdFD") and is_same_on_any_device(ufunc, np.dtype(codes[0])):
            arrays = [hostile(np.dtype(code), seed) for seed, code in enumerate(codes)]
            if ufunc is np.power and codes[0] in "bl":
                arrays[1] &= 127
            try:
                on_both(ufunc, *arrays)
            except AssertionError as error:
                failures.append(f"{loop}: {error}")
    assert not failures, "".join(failures)


@pytest.mark.parametrize("source", "?blLefdFD")
def test_casts_give_the_cpus_bits(source):
    on_both(lambda x: tuple(map(x.astype, "?bBiIlLefdFD")), hostile(np.dtype(source), 0))


def test_raw_words_are_curands(cupy):
    source = """#include <curand_kernel.h>
        extern "C" __global__ void words(uint4* out) {
            curandStatePhilox4_32_10_t state;
            curand_init(0x123456789abcdefULL, threadIdx.x % 256, 4 * (threadIdx.x / 256), &state);
            out[threadIdx.x] = curand4(&state);
        }"""
    theirs, key = cupy.empty((768, 4), np.uint32), Generator(0x123456789ABCDEF, grid=1).key(0)
    cupy.RawKernel(source, "words")((1,), (768,), (theirs,))
    assert theirs.tolist() == [list(words_at(key, call, 0)) for call in range(768)]


def test_strided_draws_are_successive_torch_draws():
    torch = pytest.importorskip("torch")
    gpu = torch.cuda.get_device_properties(0)
    rng = Generator(42, gpu.multi_processor_count * gpu.max_threads_per_multi_processor // 256)
    torch.manual_seed(42)
    for size in (5, 1000, 3_000_001, 77, 20_000_000, 270_336):
        assert_same_bits(
            rng.random(size, np.float32, order="strided").gather(), torch.rand(size, device="cuda").cpu().numpy()
        )


def test_draws_inside_a_cupy_kernel_are_the_array_draws(cupy):
    from cupyx import jit

    @jit.rawkernel()
    def fill(key, out):
        index = jit.grid(1)
        out[0, index], out[1, index] = uniform_at(key, index, 0), normal_at(key, index, 0)
        out[2, index] = normal32_at(key, index, 0)
        out[3, index] = uniform32x4_at(key, index, 0)[0]

    fill[400, 256](cupy.asarray(Generator(9, 1).key(102_400)), out := cupy.empty((4, 102_400)))
    expected = [Generator(9, 1).random(102_400), Generator(9, 1).normal(size=102_400)]
    expected += [Generator(9, 1).standard_normal(102_400, np.float32), Generator(9, 1).random(409_600, np.float32)[::4]]
    assert_same_bits(out, np.array([each.gather() for each in expected]))


@pytest.fixture
def stall(cupy):
    """Enqueues about half a second of waiting, and gives an event that follows it."""
    source = 'extern "C" __global__ void spin() { long long t = clock64(); while (clock64() - t < 1000000000) {} }'
    spin = cupy.RawKernel(source, "spin")

    def enqueue():
        spin((1,), (1,), ())
        return cupy.cuda.get_current_stream().record()

    return enqueue


@pytest.mark.real_ranks
@pytest.mark.parametrize("kind", ["ordinary", "wide", "special"])
def test_a_chain_of_operations_never_waits(stall, kind):
    x, comm = spmd.distribute(values(0, (600, 500), float, kind)), spmd.Communicator()

    def chain():
        y = np.exp(x * Generator(0).normal(like=x)) + x.astype(np.float32)
        y = spmd.local_map(lambda u: u[2:, 1:-1] - u[1:-1, :-2], y, halo=1, mode="constant")
        results = spmd.resolve(
            y.sum(), y.mean(), y.max(), y.var(), y.any(), y.argmax(), np.vdot(x, y), np.linalg.norm(x)
        )
        return [each.local for each in results] + [
            comm.allreduce(y.local[:50]),
            comm.allreduce(y.local[0, :3]),
            comm.allsum(y.local),
        ]

    expected = chain()
    event = stall()
    results = chain()
    assert not event.done
    for got, wanted in zip(results, expected):
        assert_same_bits(got, wanted)


def test_sync_waits(stall):
    x = spmd.ones(9)
    event = stall()
    with spmd.policy(sync=True):
        x + x
    assert event.done
    event = stall()
    spmd.synchronize()
    assert event.done


@pytest.mark.real_ranks
def test_arrays_cross_streams_in_order(cupy, stall):
    first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    for is_slow in (False, True):
        with spmd.policy(stream=first):
            stall() if is_slow else None
            x = spmd.full(1 << 20, 1.0 + is_slow)
            pending = x.sum()
        with spmd.policy(stream=second):
            assert float(pending) == (1 + is_slow) << 20
            stall() if is_slow else None
            doubled = x[1:] * 2
            x[:1] = 7
        with first:
            assert float(x[0]) == 7
            del x
            cupy.zeros(1 << 20)
        assert float(doubled.min()) == 2 + 2 * is_slow


def test_to_device():
    x = spmd.distribute(array := values(0, (4, 5), np.float32, "special"), spmd.Mesh(device="cpu"))
    moved = x.to_device("cuda")
    assert (moved.device, moved.placements, type(moved.local).__module__) == ("cuda", x.placements, "cupy")
    assert_same_bits((moved.to_device("cpu") + x).gather(), array + array)


def test_more_than_two_to_the_32_elements(cupy):
    count = 2**32 + 5
    x = Generator(1).random(count, np.float32)
    assert_same_bits(x[-3:].gather(), Generator(1).random(count, np.float32, at=np.arange(count - 3, count)))
    halves = spmd.Accumulator()
    halves.add(x[: 2**31 + 1])
    halves.add(x[2**31 + 1 :])
    assert float(x.sum()) == float(halves.result()) and abs(float(x.mean()) - 0.5) < 1e-4
    x[-2] = 3
    x *= 2
    assert (float(x.max()), int(x.argmax())) == (6, count - 2)


def test_a_contended_scatter_add_a_thousand_times():
    rng = Generator(2)
    labels, weights = rng.integers(4, size=300_000), np.exp(rng.normal(0, 6, 300_000))
    on_cpu = np.bincount(labels.to_device("cpu"), weights.to_device("cpu")).gather()
    assert {np.bincount(labels, weights).gather().tobytes() for _ in range(1000)} == {on_cpu.tobytes()}


def test_running_out_of_memory_on_one_rank_ends_the_job(tmp_path):
    body = """
        x = spmd.ones(9)
        float(x.sum())
        if x.mesh.rank == 1:
            x.local.repeat(1 << 38)
        float(x.sum())
    """
    job = mpiexec(2, script(tmp_path, body), timeout=120)
    assert job.returncode != 0 and "rank 1 of 2 failed" in job.stderr and "OutOfMemoryError" in job.stderr


def test_an_nccl_error_in_the_background_ends_the_job(tmp_path):
    body = """
        import time
        from unittest.mock import Mock
        from cupy.cuda import nccl
        mesh = spmd.Mesh()
        transport = mesh._group.nccl
        if mesh.rank == 1:
            transport._comm = Mock(check_async_error=Mock(side_effect=nccl.NcclError(2)))
        time.sleep(60)
    """
    job = mpiexec(2, script(tmp_path, body), timeout=50)
    assert job.returncode != 0 and "NCCL has failed in the background" in job.stderr


def test_ranks_that_share_a_gpu_go_through_mpi(tmp_path):
    body = """
        x = spmd.arange(6.0).reshape(3, 2)
        spmd.print(x.mesh._group.nccl, x.T.redistribute(None).sum(0), x.max())
    """
    assert spmd_run("-n", 2, script(tmp_path, body)).stdout == "None [1. 5. 9.] 5.0\n"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["ordinary", "wide"])
def test_large_arrays_give_the_cpus_bits(dtype, kind):
    def run(x):
        return (
            np.exp(x),
            np.sin(x[:, 1:]),
            x * x[0],
            x.cumsum(),
            x.cumsum(1),
            x.cumsum(0),
            x.sum(0),
            (x > 4).any(),
            (x > 3).any(1),
        )

    on_both(run, values(0, (1100, 1237), dtype, kind))


def test_kernels_from_ptx(cupy, monkeypatch):
    known = cupy.cuda.nvrtc.getSupportedArchs()
    older = [each for each in known if each < int(cupy.cuda.Device().compute_capability)]
    if not older:
        pytest.skip("NVRTC knows no older GPU")
    monkeypatch.setattr(cupy.cuda.nvrtc, "getSupportedArchs", lambda: older)

    @spmd.kernel
    def unfused(a, b):
        return a * b - 1, a * np.float32(2.0**-140)

    a, b = np.full(3, 1 + 2.0**-15, np.float32), np.full(3, 1 - 2.0**-15, np.float32)
    for got, expected in zip(unfused(cupy.asarray(a), cupy.asarray(b)), unfused.function(a, b)):
        assert_same_bits(got, expected)


def test_a_mesh_in_another_thread(cupy):
    x = spmd.arange(5.0)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: float((x + spmd.ones(5)).sum())).result() == 15


@pytest.mark.parametrize(("start", "chosen"), [("pass", "3"), ("cupy.cuda.Device(0).use()", "0")])
def test_cuda_tells_whether_the_user_has_chosen_a_gpu(tmp_path, start, chosen):
    body = f"""
        import cupy
        from unittest.mock import patch
        {start}
        count = cupy.cuda.runtime.getDeviceCount
        with patch("cupy.cuda.Device"), patch("cupy.cuda.runtime.getDeviceCount", lambda: 4 + 0 * count()):
            print(spmd.core.gpus._Gpus()._usual)
    """
    job = spmd_run(script(tmp_path, body), FLUX_JOB_SIZE="1", FLUX_TASK_RANK="0", FLUX_TASK_LOCAL_ID="3")
    assert job.stdout.strip() == chosen, job.stderr
