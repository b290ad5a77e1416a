//! The driver calls that an operation ends in, with nothing of ours around them.

use anyhow::Result;
use cudarc::driver::sys::{self, CUlaunchAttributeID::*};
use rowfuse::{Architecture, Plan, Stream, raw::Operation};
use std::{mem, ptr};

/// A `cuLaunchKernelEx` for each kernel, with the entry, the grid and the arguments that the library
/// would pass.
pub struct BareLaunches {
    /// It owns the arguments that the launches point to.
    graph: sys::CUgraph,
    launches: Vec<Launch>,
}

struct Launch {
    node: sys::CUDA_KERNEL_NODE_PARAMS,
    config: sys::CUlaunchConfig,
    _attributes: Vec<sys::CUlaunchAttribute>,
}

impl BareLaunches {
    /// Captures the operation in a graph, and reads the launches out of that.
    ///
    /// # Safety
    /// The stream's context is current. The stream and the operands outlive the result.
    pub unsafe fn of(operation: &impl Operation, stream: &Stream) -> Result<Self> {
        let (plan, handle) = (operation.plan(stream.device())?, stream.as_raw().cast());
        let (mut graph, mut count) = (ptr::null_mut(), 0);
        // SAFETY: the caller vouches for the handles, and every node of the graph is a kernel.
        let launches = unsafe {
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            sys::cuStreamBeginCapture_v2(handle, mode).result()?;
            let queued = operation.launch(stream);
            sys::cuStreamEndCapture(handle, &mut graph).result()?;
            queued?;
            sys::cuGraphGetNodes(graph, ptr::null_mut(), &mut count).result()?;
            let mut nodes = vec![ptr::null_mut(); count];
            sys::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count).result()?;
            let launches = nodes.into_iter().map(|node| Launch::of(node, stream, plan));
            launches.collect::<Result<_>>()?
        };
        Ok(Self { graph, launches })
    }

    pub fn count(&self) -> usize {
        self.launches.len()
    }

    pub fn launch(&self) -> Result<()> {
        for Launch { node, config, .. } in &self.launches {
            // SAFETY: this is the library's own launch, whose operands `of` was promised.
            unsafe { sys::cuLaunchKernelEx(config, node.func, node.kernelParams, node.extra) }
                .result()?;
        }
        Ok(())
    }
}

impl Launch {
    /// # Safety
    /// `handle` is a live kernel node.
    unsafe fn of(handle: sys::CUgraphNode, stream: &Stream, plan: Plan) -> Result<Self> {
        let mut cluster = attribute(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
        // SAFETY: the caller vouches for the handle, and zeros are a valid node.
        let (node, has_cluster) = unsafe {
            let mut node: sys::CUDA_KERNEL_NODE_PARAMS = mem::zeroed();
            sys::cuGraphKernelNodeGetParams_v2(handle, &mut node).result()?;
            if plan.cluster > 1 {
                sys::cuGraphKernelNodeGetAttribute(handle, cluster.id, &mut cluster.value)
                    .result()?;
            }
            (node, cluster.value.clusterDim.x > 1)
        };

        let mut attributes = Vec::from_iter(has_cluster.then_some(cluster));
        if plan.dependent_launch && stream.device().info().architecture != Architecture::Sm80 {
            let mut dependent = attribute(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
            dependent.value.programmaticStreamSerializationAllowed = 1;
            attributes.push(dependent);
        }
        let config = sys::CUlaunchConfig {
            gridDimX: node.gridDimX,
            gridDimY: node.gridDimY,
            gridDimZ: node.gridDimZ,
            blockDimX: node.blockDimX,
            blockDimY: node.blockDimY,
            blockDimZ: node.blockDimZ,
            sharedMemBytes: node.sharedMemBytes,
            hStream: stream.as_raw().cast(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        Ok(Self {
            node,
            config,
            _attributes: attributes,
        })
    }
}

impl Drop for BareLaunches {
    fn drop(&mut self) {
        // SAFETY: `self` owns the graph.
        unsafe { sys::cuGraphDestroy(self.graph) };
    }
}

fn attribute(id: sys::CUlaunchAttributeID) -> sys::CUlaunchAttribute {
    let value = sys::CUlaunchAttributeValue { pad: [0; 64] };
    sys::CUlaunchAttribute {
        id,
        pad: [0; 4],
        value,
    }
}
