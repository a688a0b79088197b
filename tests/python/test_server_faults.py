"""The server while its GPU is lost, through a Vulkan loader that wraps the real one."""

import json
import subprocess

import pytest

from serving import eventually, serve

# While the file at LOST exists, submissions fail and no device opens.
LOADER = """
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>
enum { DEVICE_LOST = -4 };
typedef int (*Submit)(void*, unsigned, void*, void*);
typedef int (*Create)(void*, void*, void*, void*);
static Submit real_submit;
static Create real_create;
static int submit(void* queue, unsigned count, void* work, void* fence) {
  return access(LOST, F_OK) ? real_submit(queue, count, work, fence) : DEVICE_LOST;
}
static int create(void* gpu, void* info, void* allocator, void* device) {
  return access(LOST, F_OK) ? real_create(gpu, info, allocator, device) : DEVICE_LOST;
}
void* vkGetInstanceProcAddr(void* instance, const char* name) {
  void* (*find)(void*, const char*) = dlsym(dlopen(REAL, RTLD_NOW), "vkGetInstanceProcAddr");
  void* found = find(instance, name);
  if (!strcmp(name, "vkQueueSubmit")) return real_submit = found, submit;
  if (!strcmp(name, "vkCreateDevice")) return real_create = found, create;
  return found;
}
"""


@pytest.mark.slow
def test_a_lost_device_is_reported_and_reloaded(command, run, tiny, tmp_path):
    if "vulkan:" not in run("devices", "--json").stdout:
        pytest.skip("no Vulkan device")
    lost, real = (
        tmp_path / "lost",
        subprocess.check_output(["cc", "-print-file-name=libvulkan.so.1"], text=True),
    )
    build = ["cc", "-shared", "-fPIC", f'-DLOST="{lost}"', f'-DREAL="{real.strip()}"', "-xc", "-"]
    subprocess.run([*build, "-o", tmp_path / "libvulkan.so.1"], input=LOADER, text=True, check=True)
    request = {"prompt": "a", "max_tokens": 2, "temperature": 0}

    with serve(command, tiny("llama")[0], device="vulkan", env={"LD_LIBRARY_PATH": str(tmp_path)}) as server:
        before = json.loads(server.request("/v1/completions", request).text)["choices"]
        lost.touch()
        failed = server.request("/v1/completions", request)
        assert (failed.status, json.loads(failed.text)["error"]["code"]) == (503, "device_failure")
        health = server.request("/health")
        assert (health.status, server.metric("healthy")) == (503, 0)
        assert "lost" in json.loads(health.text)["cause"]
        lost.unlink()
        eventually(lambda: server.request("/health").status == 200)
        assert json.loads(server.request("/v1/completions", request).text)["choices"] == before
        assert server.metric("reloads_total") == 1
