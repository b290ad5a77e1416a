//! The driver call that an operation ends in, with nothing of ours around it.

use anyhow::{Result, ensure};
use cudarc::driver::sys::{self, CUlaunchAttributeID::*};
use rowfuse::{
    Architecture, Stream,
    raw::{NormForward, Operation},
};
use std::{mem, ptr};

/// One `cuLaunchKernelEx`, with the entry, the grid and the arguments that the library would pass.
pub struct BareLaunch {
    /// It owns the arguments that `node` points to.
    graph: sys::CUgraph,
    node: sys::CUDA_KERNEL_NODE_PARAMS,
    config: sys::CUlaunchConfig,
    _attributes: Vec<sys::CUlaunchAttribute>,
}

impl BareLaunch {
    /// Captures the operation in a graph, and reads the launch out of that.
    ///
    /// # Safety
    /// The stream's context is current. The stream and the operands outlive the result.
    pub unsafe fn of(operation: &NormForward, stream: &Stream) -> Result<Self> {
        let handle = stream.as_raw().cast();
        let (mut graph, mut nodes, mut count) = (ptr::null_mut(), [ptr::null_mut(); 2], 2);
        // SAFETY: the caller vouches for the handles, and zeros are a valid node.
        let node = unsafe {
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            sys::cuStreamBeginCapture_v2(handle, mode).result()?;
            let queued = operation.launch(stream);
            sys::cuStreamEndCapture(handle, &mut graph).result()?;
            queued?;
            sys::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count).result()?;
            ensure!(count == 1, "the operation is not a single launch");
            let mut node: sys::CUDA_KERNEL_NODE_PARAMS = mem::zeroed();
            sys::cuGraphKernelNodeGetParams_v2(nodes[0], &mut node).result()?;
            node
        };

        let plan = operation.plan(stream.device())?;
        let mut attributes = Vec::new();
        if plan.cluster > 1 {
            let mut cluster = attribute(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
            let (x, y, z) = (plan.cluster, 1, 1);
            cluster.value.clusterDim = sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x, y, z };
            attributes.push(cluster);
        }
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
            hStream: handle,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        Ok(Self {
            graph,
            node,
            config,
            _attributes: attributes,
        })
    }

    pub fn launch(&self) -> Result<()> {
        let node = &self.node;
        // SAFETY: this is the library's own launch, whose operands `of` was promised.
        let status = unsafe {
            sys::cuLaunchKernelEx(&self.config, node.func, node.kernelParams, node.extra)
        };
        Ok(status.result()?)
    }
}

impl Drop for BareLaunch {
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
